"""Crafting a shard. Inputs and outputs are picklable, so that it can run on a cluster worker."""

import hashlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from sea_eval import plugins
from sea_eval.attackers.attack import Attack
from sea_eval.attackers.runtime.devices import (
    get_peak_memory_mb,
    reset_peak_memory,
    retain_freed_memory,
)
from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError
from sea_eval.pipeline.data.images import Pixels
from sea_eval.zoo.classifier import Classifier
from sea_eval.zoo.models import load_model
from sea_eval.zoo.spec import ModelSpec

# Receives the arm's name and the fractional number of the job's images that remain.
ProgressCallback = Callable[[str, float], None]


class CraftingCancelledError(Exception):
    """The run's cancellation event was set before a shard was crafted."""


@dataclass(frozen=True)
class AttackSpec:
    """Everything that a worker needs to construct an arm's `Attack`."""

    surrogates: tuple[ModelSpec, ...]
    fingerprints: tuple[str, ...]  # of the surrogates' weights when the run started
    settings: AttackSettings
    device: str
    batch_size: int | None
    plugin_directory: Path


@dataclass(frozen=True)
class AttackJob:
    """The images of one shard to craft for one arm."""

    arm: str
    spec: AttackSpec
    pixels: Pixels  # shape (N, H, W, 3)
    labels: tuple[int, ...]  # UNKNOWN_CLASS where the surrogates predict the label
    target_classes: tuple[int, ...]  # UNKNOWN_CLASS where the seed determines the class
    measure_memory: bool  # not always set, because it releases the allocator's free memory


@dataclass(frozen=True)
class AttackResult:
    """The output of an `AttackJob`."""

    pixels: Pixels  # shape (N, H, W, 3)
    target_classes: list[int] | None  # None for an untargeted attack
    seconds: float
    peak_memory_mb: float  # 0 unless the job has `measure_memory`


def craft_shard(
    jobs: list[AttackJob],
    on_progress: ProgressCallback | None = None,
    cancelled: threading.Event | None = None,
) -> list[AttackResult]:
    """Run `jobs` in order, and return one result per job.

    Args:
        jobs: One job per arm.
        on_progress: Called after every attack step.
        cancelled: Checked after every attack step.

    Raises:
        CraftingCancelledError: `cancelled` was set.
        InputError: A surrogate's weights have changed since the run started.
    """
    return [_run_job(job, on_progress, cancelled) for job in jobs]


def add_sign_noise(pixels: Pixels, epsilon: int, seed: int) -> Pixels:
    """Return the noise control of `pixels`: each value changed by ±`epsilon`, then clipped."""
    content_seed = int.from_bytes(hashlib.sha256(pixels.tobytes()).digest())
    random_words = np.random.PCG64([seed, content_seed]).random_raw(pixels.size // 4 + 1)
    # The top bit of each 16 bits equals Generator.integers(0, 2, dtype=int16), at a tenth the cost.
    bits = random_words.astype("<u8", copy=False).view("<u2")[: pixels.size] >> 15
    noise = bits.astype(np.int16).reshape(pixels.shape) * (2 * epsilon) - epsilon
    return np.asarray(np.clip(pixels + noise, 0, 255), np.uint8)


def convert_to_tensor(pixels: Pixels) -> torch.Tensor:
    """Copy `pixels` of shape (N, H, W, 3) to a uint8 tensor of shape (N, 3, H, W)."""
    return torch.from_numpy(pixels.copy()).permute(0, 3, 1, 2)


def _run_job(
    job: AttackJob, on_progress: ProgressCallback | None, cancelled: threading.Event | None
) -> AttackResult:
    def handle_step(completed_count: float) -> None:
        if on_progress:
            on_progress(job.arm, len(job.pixels) - completed_count)
        if cancelled and cancelled.is_set():
            raise CraftingCancelledError

    plugins.set_search_directory(job.spec.plugin_directory)
    attack = _get_attack(tuple(map(load_model, job.spec.surrogates)), job.spec)
    if attack.device.type == "cpu":
        retain_freed_memory()
    if job.measure_memory:
        reset_peak_memory(attack.device)
    start_time = time.perf_counter()
    images, labels, targets = convert_to_tensor(job.pixels), torch.tensor(job.labels), None
    if attack.settings.targeted:
        targets = attack.choose_targets(images, labels, torch.tensor(job.target_classes))
    return AttackResult(
        attack(images, labels, targets, on_step=handle_step).permute(0, 2, 3, 1).numpy(),
        None if targets is None else targets.tolist(),
        time.perf_counter() - start_time,
        get_peak_memory_mb(attack.device) if job.measure_memory else 0,
    )


# Cached across shards, so that the prepared models and a reduced batch size persist.
@lru_cache(maxsize=8)
def _get_attack(models: tuple[Classifier, ...], spec: AttackSpec) -> Attack:
    for model, fingerprint in zip(models, spec.fingerprints, strict=True):
        if model.fingerprint != fingerprint:
            raise InputError(
                f"the weights of {model.name} differ from those at the start of the run;"
                " restore them on every worker, or set a different --out"
            )
    return Attack(models, spec.settings, device=spec.device, batch_size=spec.batch_size)
