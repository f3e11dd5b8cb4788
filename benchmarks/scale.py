"""Measures each command's time and peak memory on 1,000 and 10,000 images, with tiny models.

python -m benchmarks.scale
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.helpers.audits import SCRIPTS_DIRECTORY, run_command, write_audit

IMAGE_COUNTS = (10, 1_000, 10_000)  # the first measures a command's fixed cost


# A process inherits its parent's peak memory, so the parent must be a minimal script.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_command(*arguments, cwd):
    start_time = time.perf_counter()
    command = ("-c", PEAK_MEMORY_SCRIPT, SCRIPTS_DIRECTORY / "sea-eval", *arguments)
    exit_code, output = run_command(*command, program=sys.executable, cwd=cwd)
    assert exit_code == 0, output
    return time.perf_counter() - start_time, int(output) / 1024


def measure_commands(directory, count):
    audit = write_audit(directory, images=count, labels=True)
    costs = {"attack": measure_command("attack", audit, cwd=directory)}
    [first_run] = directory.glob("runs/shop/2*")
    costs["run, crafted"] = measure_command("run", audit, "--out", first_run, cwd=directory)
    costs["run, cached"] = measure_command("run", audit, cwd=directory)
    second_run = max(directory.glob("runs/shop/2*"))
    costs["report"] = measure_command("report", second_run, cwd=directory)
    costs["compare"] = measure_command("compare", first_run, second_run, cwd=directory)
    costs["history"] = measure_command("history", cwd=directory)
    return costs


def main():
    results = []
    for count in IMAGE_COUNTS:
        with TemporaryDirectory() as directory:
            results.append(measure_commands(Path(directory), count))
    print(
        f"{'seconds, and MB':16}" + "".join(f"{count:>16,}" for count in IMAGE_COUNTS) + "  memory"
    )
    for command in results[0]:
        costs = [result[command] for result in results]
        cells = "".join(f"{seconds:9.1f} {memory_mb:6.0f}" for seconds, memory_mb in costs)
        print(f"{command:16}{cells}  {costs[2][1] / costs[1][1] - 1:+.0%}")


if __name__ == "__main__":
    main()
