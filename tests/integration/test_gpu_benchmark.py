import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"


@pytest.mark.slow
def test_all_gpu_benchmark_stages_run_on_cpu(tmp_path):
    for name in ("chelsea", "coffee"):
        Image.fromarray(getattr(data, name)()).save(tmp_path / f"{name}.png")
    options = "--device cpu --images 2 --batch-sizes 2 --steps 2"
    models = "--architectures test_resnet test_efficientnet"
    command = [sys.executable, SCRIPT, *options.split(), *models.split(), "--photos", tmp_path]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    stages = re.findall(r"== (\w+) took", process.stdout)
    assert stages == ["check", "paper", "default", "profile", "audit", "precision"]
    assert process.stdout.count("the throughput of torchattacks") == 4
