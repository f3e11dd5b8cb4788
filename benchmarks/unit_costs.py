"""Measures the coordinating process's time and disk space per image, excluding crafting.

    python -m benchmarks.unit_costs IMAGE_DIRECTORY

An audit at 224 pixels, with one attack and one target, on tiny models.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from sea_eval import run_audit
from tests.helpers.audits import build_attack_section, write_audit

# Both fill the report's gallery, so its cost cancels in their difference.
SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT = 50, 200


def measure_costs(directory, image_count):
    data = {"images": str(Path(sys.argv[1]).resolve()), "size": 224, "limit": image_count}
    audit = write_audit(directory, data=data, attacks=[build_attack_section(steps=1)])
    run_directory, start_time = directory / str(image_count), time.perf_counter()
    crafting_seconds = run_audit(audit, run_directory).attacks[0].seconds
    seconds = time.perf_counter() - start_time - crafting_seconds
    png_bytes = sum(path.stat().st_size for path in run_directory.glob("images/*/*"))
    return seconds * 1e3, png_bytes / 1e3, (run_directory / "answers.sqlite").stat().st_size / 1e3


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        _, small_costs, large_costs = (
            measure_costs(Path(directory), count)
            for count in (2, SMALL_IMAGE_COUNT, LARGE_IMAGE_COUNT)
        )
    for unit, small, large in zip(
        ("ms", "kB of PNG", "kB of database"), small_costs, large_costs, strict=True
    ):
        print(f"{(large - small) / (LARGE_IMAGE_COUNT - SMALL_IMAGE_COUNT):.1f} {unit} per image")
