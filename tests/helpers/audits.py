"""Small audits on tiny models, written to disk as a user would write them."""

import os
import shutil
import socket
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from PIL import Image

from sea_eval import run_audit
from sea_eval.pipeline.progress import Progress
from tests.helpers import tiny

SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
SURROGATES = [{"model": f"python:models:{name}", "classes": tiny.CLASSES} for name in "abc"]


def build_attack_section(**overrides):
    section = {"name": "sea", "recipe": "paper", "surrogates": SURROGATES}
    return section | {"per_step": 2, "steps": 4} | overrides


def build_local_target(**overrides):
    section = {"name": "tiny", "kind": "local", "model": "python:models:target"}
    return section | {"classes": tiny.CLASSES} | overrides


def write_audit(directory, *, images=12, margin=12, labels=False, data=None, **overrides):
    """Write audit.toml and return its path. The first call also writes the images and models."""
    if not (directory / "photos").exists():
        classes = tiny.write_images(directory / "photos", images, margin=margin)
        rows = (f"{name},{tiny.CLASSES[index]}\n" for name, index in classes.items())
        (directory / "labels.csv").write_text("filename,label\n" + "".join(rows), encoding="utf-8")
        shutil.copy(tiny.__file__, directory / "models.py")
    data = (
        {"images": "photos", "size": 32}
        | ({"labels": "labels.csv"} if labels else {})
        | (data or {})
    )
    sections = {
        "name": "shop",
        "data": data,
        "attacks": [build_attack_section()],
        "targets": [build_local_target()],
    }
    path = directory / "audit.toml"
    path.write_text(tomli_w.dumps(sections | overrides), encoding="utf-8")
    return path


class InterruptingProgress(Progress):
    """Raises KeyboardInterrupt once `step` has completed `count` items."""

    def __init__(self, step, count):
        self.step, self.count = step, count

    def report_progress(self, step, completed, total):
        if step == self.step and completed >= self.count:
            raise KeyboardInterrupt


def interrupt_audit(audit, output_directory, step="craft sea", count=20):
    with pytest.raises(KeyboardInterrupt):
        run_audit(audit, output_directory, progress=InterruptingProgress(step, count))


def read_arm_pixels(run_directory, arm):
    """Return the decoded images of an arm, by file name."""
    paths = sorted(Path(run_directory, "images", arm).iterdir())
    return {path.name: np.asarray(Image.open(path)).astype(int) for path in paths}


def read_image_files(run_directory):
    """Return the bytes of every image file, by its path relative to the run directory."""
    paths = Path(run_directory).glob("images/*/*")
    return {path.relative_to(run_directory): path.read_bytes() for path in paths}


def start_command(*arguments, cwd, env=None, program="sea-eval", **options):
    """Start an installed command in a subprocess, with stderr redirected to stdout."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(
        [SCRIPTS_DIRECTORY / program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
        encoding="utf-8",
        errors="replace",
        **options,
    )


def run_command(*arguments, **options):
    """Run an installed command, and return its exit status and output."""
    process = start_command(*arguments, **options)
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
