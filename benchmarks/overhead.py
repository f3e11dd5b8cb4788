"""The time that an audit spends outside the models.

    python -m benchmarks.overhead NIPS_DIRECTORY/images [--default-attack]

It prints the coordinator's time per image at 224 pixels, measured with an attack and a target that
take almost no time, and then the same with a local classifier, which decodes the three PNG files.
With --default-attack it also splits the time of a default audit of 100 images into the surrogates'
passes, the targets' passes and the rest.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from sea_eval import Adapter, Answer, Attack, Label, load_audit, run_audit
from sea_eval.attackers.prepare import PreparedModel
from sea_eval.evaluators.local.classifier import LocalClassifier

# Both counts fill the report's gallery, so fixed costs cancel in the difference of their times.
SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT = 48, 288
REPETITIONS = 3
CLASSES = ["red", "green", "blue"]
MODEL = {"model": "python:benchmarks.overhead:CornerColor", "classes": CLASSES}
COORDINATOR_TARGETS = {
    "coordinator": {"kind": "python:benchmarks.overhead:FileSizeTarget"},
    "coordinator, and a local target's decoding": {"kind": "local", **MODEL},
}
FIXED_NOISE = np.random.default_rng(0).integers(-16, 17, (224, 224, 3), np.int16)

elapsed_seconds = Counter()


class CornerColor(nn.Module):
    """A classifier whose logits are the color of the first pixel."""

    def forward(self, images):
        return images[:, :, 0, 0]


class FileSizeTarget(Adapter):
    """A target that derives its class from the size of the PNG file, without decoding it."""

    deterministic = True
    batch_size = 8

    def ask(self, images, prompt):
        return [Answer(labels=(Label(CLASSES[len(png) % len(CLASSES)]),)) for png in images]


def add_timer(function, name):
    def call_function(*arguments):
        start_time = time.perf_counter()
        result = function(*arguments)
        elapsed_seconds[name] += time.perf_counter() - start_time
        return result

    return call_function


def time_audit(sections):
    """Run an audit. Return its wall time, its CPU time and its crafting time, in seconds."""
    audit = load_audit(sections)
    with TemporaryDirectory() as directory:
        start_times = np.array([time.perf_counter(), time.process_time()])
        crafting_seconds = run_audit(audit, Path(directory)).attacks[0].seconds
        return *(
            np.array([time.perf_counter(), time.process_time()]) - start_times
        ), crafting_seconds


def add_fixed_noise(attack, images, *_, **__):
    """Replace `Attack.__call__`. The result compresses as badly as a crafted image."""
    pixels = np.clip(images.permute(0, 2, 3, 1).numpy() + FIXED_NOISE, 0, 255).astype(np.uint8)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def measure_coordinator(image_directory, title, target):
    def time_images(image_count):
        *seconds, crafting_seconds = time_audit(
            {
                "device": "cpu",
                "data": {"images": image_directory, "limit": image_count},
                "attacks": [{"recipe": "paper", "surrogates": [MODEL]}],
                "targets": [{"name": "target", **target}],
            }
        )
        return np.array(seconds) - crafting_seconds  # `add_fixed_noise` uses one core

    with patch.object(Attack, "__call__", add_fixed_noise):
        time_images(2)  # imports
        small, large = (
            np.min([time_images(count) for _ in range(REPETITIONS)], axis=0)
            for count in (SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT)
        )
    wall_ms, cpu_ms = 1000 * (large - small) / (LARGE_IMAGE_COUNT - SMALL_IMAGE_COUNT)
    print(f"{title}: {wall_ms:.1f} ms of wall time and {cpu_ms:.1f} ms of CPU time per image")


def measure_default_attack(image_directory):
    from benchmarks.frontier import TARGETS
    from benchmarks.frontier_report import MAIN_TARGETS

    forward = add_timer(PreparedModel.__call__, "surrogates")

    def time_both_passes(model, images):
        """The backward pass lasts from the gradient of the logits to that of the input."""
        images = images.view_as(images)
        logits = forward(model, images)
        if logits.requires_grad:
            logits.register_hook(lambda _: elapsed_seconds.subtract(surrogates=time.perf_counter()))
            images.register_hook(lambda _: elapsed_seconds.update(surrogates=time.perf_counter()))
        return logits

    targets = [{"name": name, **TARGETS[name]} for name in MAIN_TARGETS]
    time_audit({"data": {"images": image_directory, "limit": 1}, "targets": targets})  # loads
    compute_logits = add_timer(LocalClassifier._compute_logits, "targets")
    with (
        patch.object(PreparedModel, "__call__", time_both_passes),
        patch.object(LocalClassifier, "_compute_logits", compute_logits),
    ):
        total, *_ = time_audit(
            {"data": {"images": image_directory, "limit": 100}, "targets": targets}
        )
    print(f"default attack: {total:.1f} s in total")
    for name, seconds in {**elapsed_seconds, "other": total - elapsed_seconds.total()}.items():
        print(f"{name:11} {seconds:6.1f} s {seconds / total:6.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", help=f"at least {LARGE_IMAGE_COUNT} images")
    parser.add_argument("--default-attack", action="store_true")
    arguments = parser.parse_args()
    for title, target in COORDINATOR_TARGETS.items():
        measure_coordinator(arguments.image_directory, title, target)
    if arguments.default_attack:
        measure_default_attack(arguments.image_directory)


if __name__ == "__main__":
    main()
