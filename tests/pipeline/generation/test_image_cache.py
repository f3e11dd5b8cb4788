import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sea_eval import InputError, craft_audit, run_audit
from sea_eval.pipeline.storage.run_directory import open_stored_run
from tests.helpers.audits import (
    build_attack_section,
    build_local_target,
    read_arm_pixels,
    read_image_files,
    write_audit,
)


def mock_peak_memory(monkeypatch, *values_mb):
    values = iter(values_mb)
    monkeypatch.setattr(
        "sea_eval.pipeline.generation.worker.get_peak_memory_mb", lambda device: next(values)
    )


def test_memory_is_measured_on_one_shard_and_stored_for_all(tmp_path, monkeypatch):
    mock_peak_memory(monkeypatch, 700.0)
    directory = craft_audit(write_audit(tmp_path, images=20, shard_size=8), tmp_path / "out")
    with open_stored_run(directory) as run:
        peaks_mb = [variant.peak_memory_mb for variant in run.database.get_arm_variants("sea")]
        assert peaks_mb == [700.0] * 20


def test_memory_of_multiple_arms_includes_all_prepared_models(tmp_path, monkeypatch):
    mock_peak_memory(monkeypatch, 500.0, 700.0, 700.0, 700.0)
    attacks = [build_attack_section(), build_attack_section(name="other", seed=1)]
    audit = write_audit(tmp_path, images=16, margin=14, shard_size=8, attacks=attacks)
    report = run_audit(audit, tmp_path / "out")
    assert [row.peak_memory_mb for row in report.attacks] == [700, 700]


@settings(max_examples=10)
@given(st.integers(0, 64), st.integers(1, 7), st.sampled_from(["random", "shuffle", "fixed"]))
def test_saved_images_stay_within_epsilon(tmp_path_factory, epsilon, steps, selection):
    directory = tmp_path_factory.mktemp("audit")
    audit = write_audit(
        directory,
        images=2,
        attacks=[build_attack_section(epsilon=epsilon, steps=steps, selection=selection)],
    )
    extremes = np.random.default_rng(0).choice([0, 1, 254, 255], (32, 32, 3)).astype(np.uint8)
    Image.fromarray(extremes).save(directory / "photos/extremes.png")
    run_directory = craft_audit(audit, directory / "out")
    clean_images = read_arm_pixels(run_directory, "clean").values()
    for arm in ("sea", "noise"):
        pairs = zip(read_arm_pixels(run_directory, arm).values(), clean_images, strict=True)
        assert max(np.abs(attacked - clean).max() for attacked, clean in pairs) == epsilon


def test_non_square_jpeg_becomes_square_png_in_every_arm(tmp_path):
    audit = write_audit(tmp_path, images=1)
    Image.new("RGB", (90, 40), (140, 120, 120)).save(tmp_path / "photos/wide.JPG")
    directory = craft_audit(audit, tmp_path / "out")
    for arm in ("clean", "sea", "noise"):
        with Image.open(directory / "images" / arm / "wide.png") as saved:
            assert (saved.format, saved.size, saved.mode) == ("PNG", (32, 32), "RGB")


def test_variants_are_independent_of_shard_size_and_other_images(tmp_path):
    attacks = [build_attack_section(batch_size=1)]
    full = read_image_files(craft_audit(write_audit(tmp_path, attacks=attacks), tmp_path / "full"))
    audit = write_audit(tmp_path, attacks=attacks, shard_size=2, data={"limit": 5})
    subset = read_image_files(craft_audit(audit, tmp_path / "subset"))
    assert len(subset) == 15
    assert subset.items() <= full.items()


@pytest.mark.parametrize("arm", ["clean", "sea", "noise"])
def test_truncated_file_is_regenerated(tmp_path, arm):
    audit = write_audit(tmp_path, attacks=[build_attack_section(batch_size=1)])
    expected = read_image_files(craft_audit(audit, tmp_path / "out"))
    path = tmp_path / "out/images" / arm / "picture0005.png"
    path.write_bytes(path.read_bytes()[:100])
    assert run_audit(audit, tmp_path / "out").result("tiny", "sea").scored == 12
    assert read_image_files(tmp_path / "out") == expected


def test_unreadable_image_is_named_and_counted(tmp_path):
    audit = write_audit(tmp_path, images=8, margin=60, targets=[build_local_target(max_rate=0.9)])
    (tmp_path / "photos/corrupt.png").write_bytes(b"not an image")
    report = run_audit(audit, tmp_path / "out")
    assert list(report.images.unreadable) == ["corrupt.png"]
    assert (report.result("tiny", "sea").unreadable, report.verdict) == (1, "inconclusive")
    assert "corrupt.png" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert not report.targets[0].resumable


def test_external_images_are_scored_and_measured(tmp_path):
    source = craft_audit(
        write_audit(tmp_path, attacks=[build_attack_section(epsilon=20)]), tmp_path / "source"
    )
    attacks = [{"name": "external", "images": str(source / "images/sea")}]
    report = run_audit(write_audit(tmp_path, attacks=attacks), tmp_path / "out")
    changed_count = report.result("tiny", "external").changed
    assert (report.attacks[0].measured_epsilon, changed_count) == (20, 12)
    assert "up to 20 levels" in report.notes[0]
    for clean_path in sorted(source.glob("images/clean/*"))[1:]:
        shutil.copy(clean_path, source / "images/sea")
    gated_audit = write_audit(tmp_path, attacks=attacks, targets=[build_local_target(max_rate=0.9)])
    reason = run_audit(gated_audit, tmp_path / "copies").targets[0].reasons[0]
    assert "11 of 12 images of external are identical to the clean images" in reason
    (source / "images/sea/picture0003.png").unlink()
    with pytest.raises(InputError, match=r"one image for picture0003\.png"):
        run_audit(tmp_path / "audit.toml", tmp_path / "incomplete")
