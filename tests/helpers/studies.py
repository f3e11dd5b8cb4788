"""Builders and queries for tests that run studies on tiny models."""

import sqlite3
from contextlib import closing

from sea_eval.pipeline.studies.config import load_study
from tests.helpers import tiny

IMAGE_COUNT = 9


def build_model_entry(name):
    return {"model": f"python:tests.helpers.tiny:{name}", "classes": tiny.CLASSES}


def build_pool(size):
    return [build_model_entry("abcd"[index % 4]) for index in range(size)]


def build_local_target(name, factory="target", **options):
    return {"name": name, "kind": "local"} | build_model_entry(factory) | options


def build_emulated_targets(name, emulators, **options):
    return [
        emulators[entry["kind"]].build_target_config(**options) | entry
        for entry in load_study(name).config.targets
    ]


def get_estimates(result):
    return {cell.name: estimates for cell, estimates in result.results.rows}


def sum_counts(tmp_path, sql):
    """Sum the result of the counting query `sql` over all audits."""
    counts = []
    for path in tmp_path.glob("out/audits/*/answers.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            counts += database.execute(sql).fetchone()
    return sum(counts)


def count_crafted_images(tmp_path):
    return sum_counts(tmp_path, "SELECT count(*) FROM pictures WHERE seconds > 0 AND NOT reused")


def count_responses(tmp_path):
    return sum_counts(tmp_path, "SELECT count(*) FROM answers")
