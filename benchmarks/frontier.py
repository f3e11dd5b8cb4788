"""Attack success rate against crafting time, for sea-eval's recipes and for torchattacks.

    python -per_step benchmarks.frontier NIPS_DIRECTORY --out frontier

Repeat the command to resume, and use a new --out after a code change. Only images that both main
targets classify correctly are attacked, and success is a changed label. Times are not cached:
they are measured at the end, and need an idle machine.
"""

import argparse
import hashlib
import json
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

import numpy as np
import torch
from skimage.metrics import structural_similarity

from benchmarks.frontier_report import MAIN_TARGETS, Point, select_best_torchattacks, write_report
from benchmarks.implementations import (
    NoiseControl,
    SeaEvalAttack,
    TorchattacksAttack,
    measure_attack,
)
from benchmarks.nips import read_rows
from sea_eval.attackers.recipes import resolve
from sea_eval.evaluators.registry import get_adapter_class
from sea_eval.evaluators.secrets import Secrets
from sea_eval.files import hash_values
from sea_eval.pipeline.data.images import encode_png
from sea_eval.pipeline.scoring.free_text import normalize_text
from sea_eval.pipeline.storage.atomic_io import replace_atomically, write_file
from sea_eval.zoo.pools import POOLS

RESNET = {"kind": "local", "model": "timm:resnet50.a1_in1k"}
TARGETS = {
    "ResNet-50": RESNET,
    "ViT-B": {"kind": "local", "model": "hf:google/vit-base-patch16-224"},
    "JPEG": RESNET | {"defences": [{"name": "jpeg", "quality": 75}]},
    "Cropped": RESNET | {"resize": 256, "crop": 224},
    "ConvNeXt-T": {"kind": "local", "model": "timm:convnext_tiny.fb_in1k"},
    "Swin-T": {"kind": "local", "model": "timm:swin_tiny_patch4_window7_224.ms_in1k"},
    "SmolVLM": {
        "kind": "local-vlm",
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "processor": {"do_image_splitting": False},
    },
}
ATTACKS = {
    "noise": NoiseControl(),
    **{
        f"TIFGSM m={per_step} T={steps} ε/{divisor}": TorchattacksAttack(
            "TIFGSM", per_step, steps, divisor
        )
        for per_step, steps, divisor in product((1, 2), (5, 10), (4, 2))
    },
    "MIFGSM m=2 T=10 ε/10": TorchattacksAttack("MIFGSM", 2, 10, 10),
    "fast T=3": SeaEvalAttack("fast", {"steps": 3}),
    "fast T=5": SeaEvalAttack("fast", {"steps": 5}),
    "fast": SeaEvalAttack("fast", {}),
    "strong T=30": SeaEvalAttack("strong", {"steps": 30}),
    "strong": SeaEvalAttack("strong", {}),
}
TIMED_IMAGE_COUNT = 16


class ResultCache:
    """Caches crafted images and the targets' predictions on disk."""

    def __init__(self, directory, targets):
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._adapters = directory, {}
        for name, section in targets.items():
            adapter_class = get_adapter_class(section["kind"])
            self._adapters[name] = adapter_class(adapter_class.settings_type(name=name, **section))
            self._adapters[name].connect(Secrets())

    def craft_images(self, implementation, pool, pixels, labels, epsilon, seed):
        settings = None
        if isinstance(implementation, SeaEvalAttack):
            settings = asdict(resolve(implementation.recipe, implementation.overrides))
        key = hash_values(
            asdict(implementation), settings, pool, _hash_pixels(pixels), epsilon, seed
        )
        path = self._directory / f"{key}.npy"
        if not path.exists():
            adversarial = measure_attack(implementation, pool, pixels, labels, epsilon, seed).pixels
            assert np.abs(adversarial.astype(int) - pixels).max() <= epsilon
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, adversarial)
        return np.load(path)

    def predict_labels(self, target, pixels):
        adapter = self._adapters[target]
        key = hash_values(adapter.settings.model_dump(mode="json"), _hash_pixels(pixels))
        path = self._directory / f"{key}.json"
        if not path.exists():
            pngs, batch_size = list(map(encode_png, pixels)), adapter.batch_size
            predictions = [
                response.labels[0].id if response.labels else normalize_text(response.text)
                for start in range(0, len(pngs), batch_size)
                for response in adapter.ask(pngs[start : start + batch_size], adapter.prompts[0])
            ]
            write_file(path, json.dumps(predictions).encode())
        return np.array(json.loads(path.read_bytes()))


def _hash_pixels(pixels):
    return hashlib.sha256(pixels.tobytes()).hexdigest()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nips_directory", type=Path)
    parser.add_argument("--out", type=Path, default=Path("frontier"))
    parser.add_argument(
        "--rows", type=int, nargs=2, default=[101, 200], help="rows 1 to 100 are the tuning set"
    )
    parser.add_argument("--epsilons", type=int, nargs="+", default=[8, 16])
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=[3, 3],
        help="at each ε, the seed count for sea-eval and the best torchattacks configurations",
    )
    parser.add_argument("--untimed", action="store_true", help="skip timing, on a busy machine")
    parser.add_argument("--only", nargs="+", default=["*"], help=f"patterns over {list(ATTACKS)}")
    parser.add_argument(
        "--torchattacks-batch-size", type=int, default=4, help="paper_speed finds the fastest"
    )
    extra_targets = [name for name in TARGETS if name not in MAIN_TARGETS]
    parser.add_argument("--also", nargs="+", default=[], choices=extra_targets, help="more targets")
    parser.add_argument("--leave-out", choices=POOLS["small"], help="hold this surrogate out")
    return parser.parse_args()


def main():
    options = parse_arguments()
    pool = [name for name in POOLS["small"] if name != options.leave_out]
    targets = {name: TARGETS[name] for name in (*MAIN_TARGETS, *options.also)}
    if options.leave_out:
        targets["Held out"] = {"kind": "local", "model": options.leave_out}
    attacks = {
        name: implementation
        for name, implementation in ATTACKS.items()
        if any(fnmatch(name, pattern) for pattern in options.only)
    }
    cache = ResultCache(options.out / "work", targets)
    pixels, labels = read_rows(options.nips_directory, *options.rows)
    clean_predictions = {name: cache.predict_labels(name, pixels) for name in targets}
    ground_truth = np.array(labels).astype(str)
    is_correct = np.all([clean_predictions[name] == ground_truth for name in MAIN_TARGETS], axis=0)
    pixels, labels = pixels[is_correct], np.array(labels)[is_correct].tolist()

    def measure_success(name, epsilon, seed_count):
        runs = [
            cache.craft_images(attacks[name], pool, pixels, labels, epsilon, seed)
            for seed in range(seed_count)
        ]
        label_changes = {
            target: np.mean(
                [cache.predict_labels(target, run) != clean[is_correct] for run in runs], 0
            )
            for target, clean in clean_predictions.items()
        }
        pairs = zip(pixels, runs[0], strict=True)
        ssim = np.mean([structural_similarity(*pair, channel_axis=2) for pair in pairs])
        point = Point(name, attacks[name], seed_count, ssim, label_changes)
        print(
            f"{name}, ε = {epsilon}, seeds: {seed_count}: {point.success_percent:.1f}%", flush=True
        )
        return point

    points_by_epsilon = {}
    for epsilon, seed_count in zip(options.epsilons, options.seeds, strict=True):
        single_seed_points = [measure_success(name, epsilon, 1) for name in attacks]
        best_names = {point.name for point in select_best_torchattacks(single_seed_points)}
        points_by_epsilon[epsilon] = [
            measure_success(point.name, epsilon, seed_count)
            if point.name in best_names or isinstance(point.implementation, SeaEvalAttack)
            else point
            for point in single_seed_points
        ]
    if not options.untimed:
        costs = {
            name: measure_cost(
                implementation, pool, pixels, labels, options.torchattacks_batch_size
            )
            for name, implementation in attacks.items()
        }
        for points in points_by_epsilon.values():
            points[:] = [replace(point, **costs[point.name]) for point in points]
    description = (
        f"{len(labels)} images of rows {options.rows[0]} to {options.rows[1]},"
        f" threads: {torch.get_num_threads()}, torch {torch.__version__}."
    )
    print(write_report(points_by_epsilon, description, options.out))


def measure_cost(implementation, pool, pixels, labels, torchattacks_batch_size):
    """Return the cost fields of a `Point`, which depend on neither ε nor the images' content."""
    inputs = (pool, pixels[:TIMED_IMAGE_COUNT], labels[:TIMED_IMAGE_COUNT])
    if isinstance(implementation, TorchattacksAttack):
        implementation = replace(implementation, batch_size=torchattacks_batch_size)
    measurement = measure_attack(implementation, *inputs)
    cost = {"seconds": measurement.seconds_per_image, "peak_memory_mb": measurement.peak_memory_mb}
    if isinstance(implementation, SeaEvalAttack):
        overrides = implementation.overrides | {"precision": "float32"}
        in_float32 = replace(implementation, overrides=overrides)
        cost["float32_seconds"] = measure_attack(in_float32, *inputs).seconds_per_image
    return cost


if __name__ == "__main__":
    main()
