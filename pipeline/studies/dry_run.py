"""A study's dry run: the missing files, the paid queries and the estimated crafting time."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean

import timm
import torch
from torch import Tensor, nn

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.runtime.devices import retain_freed_memory
from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError
from sea_eval.pipeline.config.attack import AttackConfig
from sea_eval.pipeline.data.dataset import load_dataset
from sea_eval.pipeline.querying.targets import create_targets
from sea_eval.pipeline.reporting.tables import Table
from sea_eval.pipeline.runner.dry_run import describe_audit
from sea_eval.pipeline.scoring.formatting import format_duration
from sea_eval.pipeline.studies.audits import group_cells
from sea_eval.pipeline.studies.resolution import ResolvedStudy, resolve_cell_settings
from sea_eval.zoo.hub import set_hub_access
from sea_eval.zoo.models import load_model
from sea_eval.zoo.spec import ModelSpec


def plan_study(resolved: ResolvedStudy, out: Path) -> tuple[Table, list[str]]:
    """Estimate the cost of a study, without downloading, querying or writing anything.

    Args:
        resolved: The study.
        out: The output directory, which is excluded from the image search.

    Returns:
        A table with the estimated time of each cell, and the notes to print below it.
    """
    config, heading = resolved.study.config, resolved.study.heading
    if config.measure == "models":
        rows = [[cell.name] for cell in resolved.cells]
        return Table(heading, ["Cell"], rows), ["This study requires no images and no models."]
    notes = resolved.missing_file_messages
    if resolved.dropped_cells:
        notes.append(f"Too few surrogates are available for: {', '.join(resolved.dropped_cells)}.")
    image_counts = {cell.name: cell.limit or 1000 for cell in resolved.cells}
    if "images" in config.data:
        for group in group_cells(resolved, out):
            audit = group.audit
            image_counts |= dict.fromkeys(group.cell_names, len(load_dataset(audit).samples))
            pairs = zip(audit.targets, create_targets(audit, offline=False), strict=True)
            hosted = tuple(settings for settings, target in pairs if target.record.host)
            notes += describe_audit(audit.model_copy(update={"targets": hosted}), offline=False)[1:]
    else:
        notes.append("Pass --images to count the images and the queries to hosted targets.")
    image_size, rows, total_seconds = config.data.get("size", 224), [], 0.0
    uncached_models: set[str] = set()
    for cell in resolved.cells:
        settings, image_count = resolve_cell_settings(cell), image_counts[cell.name]
        pass_count = count_passes(settings, len(cell.surrogates))
        if config.measure == "diversity":  # also computes each surrogate's individual gradient
            pass_count += settings.steps * settings.per_step
        pass_seconds = _estimate_pass_time(resolved.build_attack(cell), image_size, uncached_models)
        seconds = config.seeds * image_count * pass_count * pass_seconds
        rows.append([cell.name, str(image_count), f"{pass_count:.0f}", format_duration(seconds)])
        total_seconds += seconds
    notes.append(
        f"Crafting without cached images would take about {format_duration(total_seconds)} on this"
        " machine, estimated from one pass through each surrogate. Query time is not included."
    )
    if uncached_models:
        notes.append(f"{len(uncached_models)} uncached surrogates were timed as a ResNet-50.")
    return Table(heading, ["Cell", "Images", "Passes per image", "Time"], rows), notes


def count_passes(settings: AttackSettings, pool_size: int) -> float:
    """Count the forward-backward passes per image, extrapolating from the attack's first step."""
    calls: list[object] = []

    def stop_attack(completed_images: float) -> None:
        raise _FirstStepCompletedError

    # A lambda, because copies of the model share a function but would copy a bound method's list.
    model = _CountingModel(lambda tensor: calls.append(tensor))
    attack = Attack([model] * pool_size, settings, device="cpu")
    for _ in range(2):  # the first run includes the passes of model preparation
        calls.clear()
        with suppress(_FirstStepCompletedError):
            attack(torch.full((1, 3, 16, 16), 0.5), [0], on_step=stop_attack)
    return len(calls) / 2 * settings.steps


class _FirstStepCompletedError(Exception):
    """Aborts an attack after its first step."""


class _CountingModel(nn.Module):
    """A stub surrogate that calls `on_pass` in each forward pass and each backward pass."""

    def __init__(self, on_pass: Callable[[object], None]) -> None:
        super().__init__()
        self.on_pass = on_pass
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images)
        self.on_pass(logits)
        if logits.requires_grad:
            logits.register_hook(self.on_pass)  # type: ignore[no-untyped-call]
        return logits


def _estimate_pass_time(attack: AttackConfig, image_size: int, uncached_models: set[str]) -> float:
    """Return the mean seconds per pass of the surrogates, adding to `uncached_models`."""
    pass_times = []
    for spec in (surrogate.build_spec() for surrogate in attack.surrogates):
        if not (seconds := _measure_pass_time(spec, attack.device, image_size)):
            uncached_models.add(spec.name)
        pass_times.append(seconds or _measure_pass_time(None, attack.device, 224) or 0)
    return fmean(pass_times)


@cache
def _measure_pass_time(spec: ModelSpec | None, device: str, image_size: int) -> float | None:
    """Return the seconds per image of one pass, or None if the model would need a download.

    If `spec` is None, an untrained ResNet-50 is timed.
    """
    try:
        with set_hub_access(False):
            model = load_model(spec) if spec else timm.create_model("resnet50").eval()
    except InputError:
        if spec and spec.scheme in ("timm", "hf") and not spec.weights:
            return None
        raise
    attack = Attack([model], AttackSettings(steps=1), device=device)
    if attack.device.type == "cpu":
        retain_freed_memory()
    images = torch.rand(attack.get_batch_size(image_size), 3, image_size, image_size)
    attack.predict(images[:1])
    start_time = time.perf_counter()
    attack(images, 0)
    return (time.perf_counter() - start_time) / len(images)
