from contextlib import ExitStack

import pytest

from sea_eval.pipeline.studies.config import load_study
from sea_eval.pipeline.studies.runner import prepare_study, run_study
from sea_eval.zoo.pools import POOLS
from tests.helpers import tiny
from tests.helpers.emulators.services import SERVICES
from tests.helpers.studies import build_local_target, build_pool


@pytest.fixture
def data_section(tmp_path):
    rows = []
    for margin in (2, 12, 60):  # from vulnerable to robust at the default ε
        labels = tiny.write_images(tmp_path / "photos" / str(margin), 3, size=16, margin=margin)
        rows += [f"{margin}/{name},{tiny.CLASSES[label]}\n" for name, label in labels.items()]
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows), encoding="utf-8")
    return {"images": tmp_path / "photos", "labels": tmp_path / "labels.csv", "size": 16}


@pytest.fixture
def run_tiny_study(tmp_path, data_section):
    """Run a built-in study with tiny targets, and tiny pools of the same sizes as its pools."""

    def run_tiny_study(
        name, scale="small", only=(), limit=None, skip_missing=False, progress=None, **options
    ):
        config = load_study(name, scale).config
        attack = {"surrogates": build_pool(len(POOLS[config.attack["surrogates"]])), "steps": 2}
        grid = {
            axis: {
                label: entry | {"surrogates": build_pool(4)}
                for label, entry in labels.items()
                if "surrogates" in entry
            }
            for axis, labels in config.grid.items()
        }
        overrides = {
            "data": data_section,
            "grid": grid,
            "targets": [build_local_target("tiny")],
            "side_targets": [],
        } | options
        overrides["attack"] = attack | options.get("attack", {})
        prepared = prepare_study(name, scale, overrides, only=only, limit=limit)
        return run_study(prepared, tmp_path / "out", skip_missing=skip_missing, progress=progress)

    return run_tiny_study


@pytest.fixture
def emulators(monkeypatch):
    with ExitStack() as stack:
        emulators = {service.kind: stack.enter_context(service()) for service in SERVICES}
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        for emulator in emulators.values():
            for key, value in emulator.environment.items():
                monkeypatch.setenv(key, value)
        yield emulators
