"""Tests of the installed package and of its dependency declarations."""

import json
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers.audits import run_command

ROOT = Path(__file__).parents[2]


def test_constraints_pin_every_dependency_within_its_range():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w-]+==[\w.]+( ; .*)?", line)] == []
    pins = [line.partition(" ;")[0].split("==") for line in lines]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declarations = chain(project["dependencies"], *project["optional-dependencies"].values())
    for requirement in map(Requirement, declarations):
        if requirement.name != project["name"]:
            versions = [version for name, version in pins if name == requirement.name]
            assert versions, requirement
            assert all(version in requirement.specifier for version in versions), requirement


@pytest.mark.slow
def test_wheel_runs_demo_next_to_user_modules_with_clashing_names(tmp_path):
    site_directory, working_directory = tmp_path / "site", tmp_path / "work"
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run(
        [*install, site_directory, *tmp_path.glob("*.whl")], check=True, capture_output=True
    )
    (working_directory / "flows").mkdir(parents=True)
    for user_module in ("flows/__init__.py", "pipeline.py"):
        (working_directory / user_module).write_text(
            "raise ImportError('imported a user module')", encoding="utf-8"
        )

    options = {
        "program": sys.executable,
        "cwd": working_directory,
        "env": {"PYTHONPATH": str(site_directory)},
    }
    print_path = "import sea_eval.flows.audit as flow; print(flow.__file__)"
    assert run_command("-c", print_path, **options)[1].startswith(str(site_directory))
    exit_code, output = run_command("-m", "sea_eval", "demo", "--out", "demo", **options)
    assert (exit_code, "only illustrate" in output) == (0, True), output
    results = json.loads((working_directory / "demo/report.json").read_bytes())["results"]
    changed = {row["arm"]: row["changed"] for row in results if row["target"] == "resnet50"}
    assert set(changed) == {"sea", "ens", "noise"}
    assert changed["sea"] >= 4 > changed["noise"]


@pytest.mark.slow
def test_attack_needs_only_torch_timm_numpy_and_pillow():
    blocked_modules = [
        "pydantic",
        "prefect",
        "transformers",
        "scipy",
        "skimage",
        "rich",
        "typer",
        "httpx",
    ]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({blocked_modules}))
import timm, torch
from sea_eval import Attack
import sea_eval.zoo.models
model = timm.create_model("resnet10t").eval()
print(Attack([model])(torch.rand(1, 3, 32, 32)).shape)
"""
    assert run_command("-c", code, program=sys.executable, cwd=".") == (
        0,
        "torch.Size([1, 3, 32, 32])\n",
    )
