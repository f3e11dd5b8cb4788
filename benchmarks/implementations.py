"""The attack implementations that the benchmarks compare, and their common measurement.

Each measurement runs in a new process, since sea-eval reconfigures the process's allocator.
"""

import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import numpy as np
import torch

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.recipes import resolve
from sea_eval.attackers.runtime.devices import (
    get_peak_memory_mb,
    reset_peak_memory,
    retain_freed_memory,
)
from sea_eval.zoo.models import load_model

CPU = torch.device("cpu")


@dataclass(frozen=True)
class SeaEvalAttack:
    recipe: str
    overrides: dict
    batch_size: int | None = None

    def build_attack(self, models, epsilon, seed):
        retain_freed_memory()  # as the pipeline's worker does
        settings = resolve(self.recipe, {**self.overrides, "epsilon": epsilon, "seed": seed})
        return Attack(models, settings, device=CPU, batch_size=self.batch_size)


@dataclass(frozen=True)
class TorchattacksAttack:
    """MIFGSM over LightEnsemble is the paper's Algorithm 1. TIFGSM adds DI and TI to it."""

    method: str
    per_step: int
    steps: int
    step_divisor: int  # the step size is epsilon / step_divisor
    batch_size: int = 4

    def build_attack(self, models, epsilon, seed):
        import torchattacks
        from torchattacks.wrappers.lgv import LightEnsemble

        random.seed(seed)
        torch.manual_seed(seed)
        models = [model.requires_grad_() for model in models]  # timm's default
        attack = getattr(torchattacks, self.method)(
            LightEnsemble(models, order="shuffle", n_grad=self.per_step).eval(),
            eps=epsilon / 255,
            alpha=epsilon / 255 / self.step_divisor,
            steps=self.steps,
            decay=1.0,
            **({"len_kernel": 7} if self.method == "TIFGSM" else {}),
        )

        def craft_in_batches(images, labels):
            batches = zip(images.split(self.batch_size), labels.split(self.batch_size), strict=True)
            return torch.cat([attack(*batch) for batch in batches])

        return craft_in_batches


@dataclass(frozen=True)
class NoiseControl:
    """Adds ±ε to every value, with a random sign."""

    def build_attack(self, models, epsilon, seed):
        def add_noise(images, labels):
            return (images + epsilon / 255 * torch.randn_like(images).sign()).clamp(0, 1)

        torch.manual_seed(seed)
        return add_noise


@dataclass(frozen=True)
class Measurement:
    pixels: np.ndarray  # uint8, of shape (N, H, W, 3)
    seconds_per_image: float  # after the warm-up
    warm_up_seconds: float  # for the first image, including the process's one-time setup
    peak_memory_mb: float  # above that of the loaded models


def measure_attack(implementation, pool, pixels, labels, epsilon=16, seed=0):
    """Craft `pixels` on the models named in `pool`, in a new process; return a `Measurement`."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        arguments = (implementation, pool, pixels, labels, epsilon, seed)
        return executor.submit(_measure_in_process, *arguments).result()


def _measure_in_process(implementation, pool, pixels, labels, epsilon, seed):
    models = [load_model(name) for name in pool]
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    labels = torch.tensor(labels)
    reset_peak_memory(CPU)
    initial_memory_mb = get_peak_memory_mb(CPU)
    start_time = time.perf_counter()
    attack = implementation.build_attack(models, epsilon, seed)
    attack(images[:1], labels[:1])
    warm_up_end_time = time.perf_counter()
    adversarial = attack(images, labels)
    seconds_per_image = (time.perf_counter() - warm_up_end_time) / len(images)
    memory_mb = get_peak_memory_mb(CPU) - initial_memory_mb
    result = (255 * adversarial).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    return Measurement(result, seconds_per_image, warm_up_end_time - start_time, memory_mb)
