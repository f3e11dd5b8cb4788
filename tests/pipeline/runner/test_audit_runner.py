"""`run_audit` from the audit file to the report, on tiny local models."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch

from sea_eval import InputError, rescore, run_audit
from sea_eval.pipeline.storage.run_directory import read_manifest
from tests.helpers import tiny
from tests.helpers.audits import (
    build_attack_section,
    build_local_target,
    read_arm_pixels,
    read_image_files,
    write_audit,
)

FAILING_MODEL_SOURCE = """
from models import Tiny
class FailingModel(Tiny):
    def forward(self, images):
        assert images.shape[-1] != 32, "unsupported input size"
        return super().forward(images)
def build_model():
    return FailingModel(9)
"""


def test_reported_rates_match_saved_images(tmp_path):
    audit = write_audit(
        tmp_path, images=30, margin=14, labels=True, attacks=[build_attack_section(epsilon=7)]
    )
    report = run_audit(audit, tmp_path / "out")
    model = tiny.target().eval()

    def predict_classes(arm):
        images = torch.tensor(np.stack(list(read_arm_pixels(tmp_path / "out", arm).values())))
        return model(images.permute(0, 3, 1, 2) / 255).argmax(1)

    changed_count = int((predict_classes("sea") != predict_classes("clean")).sum())
    assert 0 < changed_count < 30
    stored = json.loads((tmp_path / "out/report.json").read_bytes())
    assert (stored["format"], stored["verdict"], report.verdict) == (1, "measured", "measured")
    row = {key: stored["results"][0][key] for key in ("target", "arm", "scored", "changed", "rate")}
    assert row == {
        "target": "tiny",
        "arm": "sea",
        "scored": 30,
        "changed": changed_count,
        "rate": changed_count / 30,
    }
    assert stored["attacks"][0]["images"] == 30
    assert stored["attacks"][0]["seconds"] > 0
    assert stored["attacks"][0]["peak_memory_mb"] > 0
    with (tmp_path / "out/results.csv").open(encoding="utf-8") as file:
        sea, noise = csv.DictReader(file)
    assert (sea["changed"], sea["misclassified_count"]) == (str(changed_count), str(changed_count))
    assert (noise["arm"], noise["changed"]) == ("noise", "0")


def test_epsilon_zero_changes_no_file_or_response(tmp_path):
    audit = write_audit(
        tmp_path,
        attacks=[build_attack_section(epsilon=0)],
        targets=[build_local_target(max_rate=0.5)],
    )
    report = run_audit(audit, tmp_path / "out")
    files = read_image_files(tmp_path / "out")
    assert all(png == files[path.parents[1] / "clean" / path.name] for path, png in files.items())
    assert (report.result("tiny", "sea").changed, report.verdict) == (0, "inconclusive")


def test_target_with_surrogate_weights_is_white_box(tmp_path):
    (tmp_path / "duplicate.py").write_text("from models import b as model", encoding="utf-8")
    targets = [
        build_local_target(),
        build_local_target(name="duplicate", model="python:duplicate:model"),
    ]
    report = run_audit(write_audit(tmp_path, targets=targets), tmp_path / "out")
    assert [row.white_box for row in report.results] == [False, False, True, False]


def test_failing_local_target_does_not_stop_other_targets(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_MODEL_SOURCE, encoding="utf-8")
    targets = [
        build_local_target(name="failing", model="python:failing:build_model"),
        build_local_target(),
    ]
    report = run_audit(write_audit(tmp_path, targets=targets), tmp_path / "out")
    assert [target.verdict for target in report.targets] == ["inconclusive", "measured"]
    assert "unsupported input size" in report.targets[0].reasons[0]
    states = [target.state for target in read_manifest(tmp_path / "out").targets]
    assert states == ["stopped", "finished"]


def test_crafting_ends_when_every_target_has_stopped(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_MODEL_SOURCE, encoding="utf-8")
    targets = [build_local_target(model="python:failing:build_model")]
    report = run_audit(write_audit(tmp_path, targets=targets, shard_size=4), tmp_path / "out")
    assert (report.attacks[0].images, report.targets[0].resumable) == (4, True)


def test_finished_run_is_not_repeated(tmp_path):
    run_audit(write_audit(tmp_path), tmp_path / "out")
    with pytest.raises(InputError, match="finished run"):
        run_audit(tmp_path / "audit.toml", tmp_path / "out")
    assert (tmp_path / "out/report.json").exists()


def test_copied_run_is_rescored_without_audit_file(tmp_path):
    report = run_audit(write_audit(tmp_path / "audit", labels=True), tmp_path / "audit/out")
    shutil.copytree(tmp_path / "audit/out", tmp_path / "copy")
    shutil.rmtree(tmp_path / "audit")
    assert rescore(tmp_path / "copy").results == report.results
    assert rescore(tmp_path / "copy", max_rate=0.2).verdict == "breach"


def test_corrupt_source_run_is_ignored(tmp_path):
    audit = write_audit(tmp_path)
    run_audit(audit, tmp_path / "corrupt")
    (tmp_path / "corrupt/answers.sqlite").write_bytes(b"not a database" * 100)
    report = run_audit(audit, tmp_path / "out", reuse=[tmp_path / "corrupt", tmp_path / "missing"])
    assert (report.attacks[0].images, report.attacks[0].reused) == (12, 0)
