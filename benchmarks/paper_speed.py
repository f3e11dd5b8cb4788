"""Times recipe `paper` against the same algorithm in torchattacks.

    python -m benchmarks.paper_speed NIPS_DIRECTORY

Both use every model equally often, so that neither benefits from sampling the cheaper ones.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.implementations import SeaEvalAttack, TorchattacksAttack, measure_attack
from benchmarks.nips import read_rows
from sea_eval.zoo.pools import POOLS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nips_directory", type=Path)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--precision", default="auto", choices=["auto", "float32"])
    options = parser.parse_args()
    pixels, labels = read_rows(options.nips_directory, 101, 100 + options.images)

    print(f"{len(labels)} images, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{'':13} batch  s/image  first image s  MB above loaded models")
    seconds = {"sea-eval": [], "torchattacks": []}
    overrides = {"per_step": 2, "selection": "shuffle", "precision": options.precision}
    for batch_size in options.batch_sizes:
        implementations = (
            SeaEvalAttack("paper", overrides, batch_size),
            TorchattacksAttack(
                "MIFGSM", per_step=2, steps=10, step_divisor=10, batch_size=batch_size
            ),
        )
        # Interleaved, so that a drift in the machine's speed affects both equally.
        for name, implementation in zip(seconds, implementations, strict=True):
            result = measure_attack(implementation, POOLS["small"], pixels, labels)
            seconds[name].append(result.seconds_per_image)
            cells = f"{result.seconds_per_image:8.3f} {result.warm_up_seconds:14.1f}"
            print(f"{name:13} {batch_size:5} {cells} {result.peak_memory_mb:23.0f}", flush=True)
    ratio = min(seconds["torchattacks"]) / min(seconds["sea-eval"])
    print(f"Each at its best batch size, sea-eval is {ratio:.2f} times as fast as torchattacks.")


if __name__ == "__main__":
    main()
