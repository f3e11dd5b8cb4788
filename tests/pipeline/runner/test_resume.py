import json
import shutil
from dataclasses import dataclass, replace

import pytest
import torch

from sea_eval import InputError, craft_audit, rescore, run_audit
from sea_eval.attackers.recipes import RECIPES
from sea_eval.attackers.techniques import TECHNIQUES
from sea_eval.pipeline.runner import resume
from sea_eval.pipeline.storage import cache_keys
from sea_eval.pipeline.storage.run_directory import read_manifest
from tests.helpers import tiny
from tests.helpers.audits import (
    SURROGATES,
    build_attack_section,
    build_local_target,
    interrupt_audit,
    read_image_files,
    write_audit,
)


def get_modification_times(run_directory):
    return {path: path.stat().st_mtime_ns for path in run_directory.glob("images/*/*")}


@pytest.mark.parametrize(("step", "count"), [("prepare", 1), ("craft sea", 20), ("query tiny", 60)])
def test_resumed_run_equals_uninterrupted_run(tmp_path, step, count):
    audit = write_audit(tmp_path, images=40, margin=14, attacks=[build_attack_section(epsilon=7)])
    uninterrupted = run_audit(audit, tmp_path / "uninterrupted")
    interrupt_audit(audit, tmp_path / "out", step, count)
    modification_times = get_modification_times(tmp_path / "out")
    assert run_audit(audit, tmp_path / "out").results == uninterrupted.results
    assert read_image_files(tmp_path / "out") == read_image_files(tmp_path / "uninterrupted")
    assert modification_times
    assert modification_times.items() <= get_modification_times(tmp_path / "out").items()


def test_interrupted_run_is_rescored_as_inconclusive(tmp_path):
    audit = write_audit(tmp_path, images=40, margin=60, targets=[build_local_target(max_rate=0.9)])
    interrupt_audit(audit, tmp_path / "out")
    report = rescore(tmp_path / "out")
    assert (report.verdict, report.result("tiny", "sea").unasked) == ("inconclusive", 24)


def test_run_resumes_crafted_images_in_moved_directory(tmp_path):
    crafted = read_image_files(craft_audit(write_audit(tmp_path / "a"), tmp_path / "a/out"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    report = run_audit(tmp_path / "b/audit.toml", tmp_path / "b/out")
    assert (report.result("tiny", "sea").scored, read_image_files(tmp_path / "b/out")) == (
        12,
        crafted,
    )


@pytest.mark.parametrize(
    ("overrides", "expected_key"),
    [
        ({"seed": 1}, "seed"),
        ({"attacks": [build_attack_section(epsilon=8)]}, r"attacks\.sea\.epsilon"),
        (
            {"attacks": [build_attack_section(), build_attack_section(name="more")]},
            r"attacks\.more",
        ),
        (
            {"attacks": [build_attack_section(surrogates=SURROGATES[:2])]},
            r"attacks\.sea\.surrogates",
        ),
        ({"targets": [build_local_target(model="python:models:d")]}, r"targets\.tiny\.model"),
        ({"targets": [build_local_target(name="other")]}, r"targets\.tiny"),
        ({"data": {"limit": 39}}, r"data\.images"),
        ({"labels": True}, r"data\.labels"),
    ],
)
def test_resume_rejects_changed_setting_by_key(tmp_path, overrides, expected_key):
    interrupt_audit(write_audit(tmp_path, images=40), tmp_path / "out")
    with pytest.raises(InputError, match=expected_key):
        run_audit(write_audit(tmp_path, **overrides), tmp_path / "out")


@pytest.mark.parametrize("file_name", ["photos/picture0001.png", "models.py"])
def test_resume_rejects_changed_file(tmp_path, file_name):
    interrupt_audit(write_audit(tmp_path, images=40), tmp_path / "out")
    with (tmp_path / file_name).open("ab") as file:
        file.write(b"\n")
    with pytest.raises(InputError, match="other settings or inputs"):
        run_audit(tmp_path / "audit.toml", tmp_path / "out")


@pytest.mark.parametrize("role", ["target", "surrogate"])
def test_resume_rejects_changed_weights(tmp_path, role):
    model = {"model": "python:models:d", "weights": "weights.pt", "classes": tiny.CLASSES}
    overrides = {
        "target": {"targets": [build_local_target(**model)]},
        "surrogate": {"attacks": [build_attack_section(surrogates=[model], per_step=1)]},
    }
    torch.save(tiny.a().state_dict(), tmp_path / "weights.pt")
    audit = write_audit(tmp_path, images=40, **overrides[role])
    interrupt_audit(audit, tmp_path / "out")
    torch.save(tiny.b().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="weights"):
        run_audit(audit, tmp_path / "out")


def test_run_resumes_after_technique_gains_field(tmp_path, monkeypatch):
    @dataclass
    class UpgradedTechnique(TECHNIQUES["ti"]):
        kernel_shape: tuple[int, ...] = (1, 2)

    audit = write_audit(tmp_path, attacks=[build_attack_section(techniques=["ti"])])
    modification_times = get_modification_times(craft_audit(audit, tmp_path / "out"))
    monkeypatch.setitem(TECHNIQUES, "ti", UpgradedTechnique)
    changed_attack = build_attack_section(techniques=[{"name": "ti", "kernel_shape": [3]}])
    with pytest.raises(InputError, match=r"attacks\.sea\.techniques\.1\.kernel_shape"):
        run_audit(write_audit(tmp_path, attacks=[changed_attack]), tmp_path / "out")
    run_audit(
        write_audit(tmp_path, attacks=[build_attack_section(techniques=["ti"])]), tmp_path / "out"
    )
    assert get_modification_times(tmp_path / "out") == modification_times


def test_manifest_without_later_fields_resumes(tmp_path, monkeypatch):
    """Treat `precision` and `std` as later fields, and remove them from the stored manifest."""
    for name in ("FORMAT_1_ATTACK_FIELDS", "FORMAT_1_MODEL_FIELDS"):
        monkeypatch.setattr(cache_keys, name, getattr(cache_keys, name) - {"precision", "std"})
    audit = write_audit(tmp_path)
    modification_times = get_modification_times(craft_audit(audit, tmp_path / "out"))
    path = tmp_path / "out/manifest.json"

    def remove_later_fields(values):
        return {key: value for key, value in values.items() if key not in ("precision", "std")}

    manifest = json.loads(path.read_bytes(), object_hook=remove_later_fields)
    path.write_text(json.dumps(manifest), encoding="utf-8")
    assert run_audit(audit, tmp_path / "out").result("tiny", "sea").scored == 12
    assert get_modification_times(tmp_path / "out") == modification_times


def test_unhashed_field_may_change_while_other_settings_stay_pinned(tmp_path, monkeypatch):
    """Treat `precision` like `compile`, and change the recipe's default between the attempts."""
    for module in (cache_keys, resume):
        monkeypatch.setattr(module, "UNHASHED_ATTACK_FIELDS", {"precision"})
    modification_times = get_modification_times(
        craft_audit(write_audit(tmp_path), tmp_path / "out")
    )
    monkeypatch.setitem(RECIPES, "paper", replace(RECIPES["paper"], settings={"epsilon": 8}))
    run_audit(
        write_audit(tmp_path, attacks=[build_attack_section(precision="float32")]), tmp_path / "out"
    )
    settings = read_manifest(tmp_path / "out").settings["attacks"][0]["settings"]
    assert (settings["precision"], settings["epsilon"]) == ("float32", 16)
    assert get_modification_times(tmp_path / "out") == modification_times
