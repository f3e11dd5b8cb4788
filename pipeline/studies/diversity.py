"""The measures that query no target: gradient similarity and the number of distinct models."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from pydantic import TypeAdapter

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.diversity import Diversity, measure_diversity
from sea_eval.attackers.runtime.devices import retain_freed_memory
from sea_eval.files import hash_file
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.data.images import Pixels, UnreadableImageError, read_image
from sea_eval.pipeline.generation.arms import CraftedArm, load_arms
from sea_eval.pipeline.generation.worker import convert_to_tensor
from sea_eval.pipeline.progress import Progress
from sea_eval.pipeline.storage.atomic_io import write_file
from sea_eval.pipeline.storage.cache_keys import build_diversity_key
from sea_eval.pipeline.studies.audits import CellGroup
from sea_eval.pipeline.studies.grid import Cell
from sea_eval.pipeline.studies.resolution import resolve_cell_settings
from sea_eval.pipeline.studies.results import Estimate, Estimates, StudyResults
from sea_eval.zoo.models import load_model

_SIMULATED_SCHEDULE_COUNT = 200
# Together, in the order of the fields of `Diversity`.
_COSINE_COLUMNS = ("D_i", "D_c", "D_i of signs", "D_c of signs")
_MODEL_COUNT_COLUMNS = ("Expected n", "Realised n")
_DIVERSITY_ADAPTER = TypeAdapter(Diversity)


def measure_gradient_similarity(
    cells: Sequence[Cell], groups: Sequence[CellGroup], out: Path, progress: Progress
) -> StudyResults:
    """Measure the gradient diversity of `cells`, caching each arm's result in `out/diversity`."""
    measurements: dict[str, list[Diversity]] = {cell.name: [] for cell in cells}
    image_counts = {}
    for group in groups:
        data, samples = group.audit.data, load_dataset(group.audit).samples
        hashes = [hash_file(sample.path) for sample in samples]
        images = {}
        for index, sample in enumerate(samples):
            with suppress(UnreadableImageError):
                images[index] = read_image(sample.path, data.size, data.fit)
        arms = load_arms(group.audit, samples).crafted
        for cell_name, arm in zip(group.cell_names, arms, strict=True):
            key = build_diversity_key(arm.arm.key, arm.labels, arm.target_classes, hashes, data)
            if not (path := out / "diversity" / f"{key}.json").exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path, _DIVERSITY_ADAPTER.dump_json(_measure_arm(arm, images, progress)))
            measurements[cell_name].append(_DIVERSITY_ADAPTER.validate_json(path.read_bytes()))
            image_counts[cell_name] = Estimate(len(images), decimals=0)
    rows = [
        (cell, {"Images": image_counts[cell.name]} | _average_seeds(measurements[cell.name]))
        for cell in cells
    ]
    note = (
        "D_i and D_c are the mean cosine similarities of gradients within a step and across steps;"
        " lower is more diverse. n is the number of distinct surrogates used per image."
    )
    return StudyResults(rows, _COSINE_COLUMNS, [note])


def count_distinct_models(cells: Sequence[Cell]) -> StudyResults:
    """Compute the number of distinct surrogates per image for `cells`. No model is loaded."""
    note = (
        "n is the number of distinct surrogates used per image: its expected value, and its mean"
        f" over {_SIMULATED_SCHEDULE_COUNT} simulated schedules."
    )
    rows = [(cell, _simulate_schedules(cell)) for cell in cells]
    return StudyResults(rows, _MODEL_COUNT_COLUMNS, [note])


def _measure_arm(arm: CraftedArm, images: dict[int, Pixels], progress: Progress) -> Diversity:
    """Measure one arm on `images`, which are keyed by sample index."""
    spec = arm.spec
    models = [load_model(surrogate) for surrogate in spec.surrogates]
    attack = Attack(models, spec.settings, device=spec.device, batch_size=spec.batch_size)
    if attack.device.type == "cpu":
        retain_freed_memory()
    return measure_diversity(
        attack,
        convert_to_tensor(np.stack(list(images.values()))),
        [arm.labels[index] for index in images],
        [arm.target_classes[index] for index in images] if spec.settings.targeted else None,
        on_step=partial(progress.report_progress, f"measure {arm.arm.name}", total=len(images)),
    )


def _average_seeds(measurements: Sequence[Diversity]) -> Estimates:
    columns = zip(*map(astuple, measurements), strict=True)
    return {
        name: Estimate(fmean(values), decimals=4 if name in _COSINE_COLUMNS else 2)
        for name, values in zip((*_COSINE_COLUMNS, *_MODEL_COUNT_COLUMNS), columns, strict=True)
        if None not in values
    }


def _simulate_schedules(cell: Cell) -> Estimates:
    settings, pool_size = resolve_cell_settings(cell), len(cell.surrogates)
    model_counts = []
    for seed in range(_SIMULATED_SCHEDULE_COUNT):
        selection = settings.build_components().selection
        schedule = selection.schedule(pool_size, settings.per_step, np.random.default_rng(seed), 0)
        used_models = set(next(schedule))
        for _ in range(settings.steps - 1):
            used_models.update(schedule.send(torch.zeros(1)))
        model_counts.append(len(used_models))
    expected_count = selection.compute_expected_model_count(
        pool_size, settings.per_step, settings.steps
    )
    columns = zip(_MODEL_COUNT_COLUMNS, (expected_count, fmean(model_counts)), strict=True)
    return {name: Estimate(value, decimals=2) for name, value in columns if value is not None}
