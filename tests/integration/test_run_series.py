"""Repeated runs of one audit: image reuse, baselines and regressions."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from sea_eval import InputError, load_audit, rescore, run_audit
from sea_eval.attackers import recipes
from sea_eval.pipeline.storage.series import Series
from tests.helpers import tiny
from tests.helpers.audits import (
    build_attack_section,
    interrupt_audit,
    read_image_files,
    write_audit,
)
from tests.helpers.classifiers import create_robust_classifier
from tests.helpers.emulators.server import EmulatedServiceError, rank_colours
from tests.helpers.emulators.services import HttpEmulator
from tests.helpers.stored_runs import create_stored_run, generate_labels


@pytest.fixture
def service(tmp_path, start_emulator):
    """An emulator with a robust classifier. Its `audit` attribute is the audit file."""
    write_audit(tmp_path, images=15)
    service = start_emulator(
        HttpEmulator(predict_labels=create_robust_classifier(tmp_path / "photos"))
    )
    service.audit = write_audit(tmp_path, targets=[service.build_target_config()])
    return service


def test_second_run_reuses_images_and_repeats_queries(service):
    first, second = run_audit(service.audit), run_audit(service.audit)
    assert (second.attacks[0].reused, second.attacks[0].seconds, service.received_image_count) == (
        15,
        0,
        120,
    )
    assert read_image_files(second.folder) == read_image_files(first.folder)
    assert all(path.stat().st_nlink == 2 for path in Path(second.folder).glob("images/*/*"))
    assert (second.verdict, second.changes[0].rose) == ("measured", False)


def test_second_run_crafts_only_new_or_changed_images(service, tmp_path):
    run_audit(service.audit)
    tiny.write_images(tmp_path / "more", 17)
    *_, new_image, replacement = sorted((tmp_path / "more").iterdir())
    shutil.copy(new_image, tmp_path / "photos/new image.png")
    shutil.copy(replacement, sorted((tmp_path / "photos").iterdir())[4])
    report = run_audit(service.audit)
    assert (report.attacks[0].images, report.attacks[0].reused) == (16, 14)
    assert report.changes[0].paired.pairs == 14


def test_regression_is_breach_until_accepted(service, run_cli, tmp_path):
    baseline = run_audit(service.audit).folder
    service.predict_labels = rank_colours
    assert run_cli("run", service.audit)[0] == 3
    shutil.rmtree(baseline)
    regressed = run_audit(service.audit)
    change = regressed.changes[0]
    assert (regressed.verdict, change.before.count, change.now.count) == ("breach", 0, 15)
    shutil.copytree(regressed.folder, tmp_path / "copy")
    assert rescore(tmp_path / "copy").verdict == "breach"
    assert run_cli("accept", regressed.folder)[0] == 0
    assert run_audit(service.audit).verdict == "measured"
    exit_code, output = run_cli("history")
    assert (exit_code, output.count("100% (15/15"), output.count("baseline")) == (0, 3, 1)


@pytest.mark.usefixtures("frozen_clock")
def test_new_run_does_not_reuse_name_of_deleted_baseline(service):
    baseline = run_audit(service.audit).folder
    shutil.rmtree(baseline)
    service.predict_labels = rank_colours
    with pytest.raises(InputError, match="is the name of a baseline"):
        run_audit(service.audit, baseline)
    regressed = run_audit(service.audit)
    assert (regressed.verdict, regressed.folder) == ("breach", f"{baseline}-02")


def test_runs_pair_after_png_encoding_changes(service, monkeypatch):
    first = run_audit(service.audit)
    before = read_image_files(first.folder)
    shutil.rmtree(first.folder)
    monkeypatch.setattr("sea_eval.pipeline.data.images._PNG_COMPRESSION_LEVEL", 0)
    second = run_audit(service.audit)
    assert all(png != before[name] for name, png in read_image_files(second.folder).items())
    assert (second.verdict, second.changes[0].paired.pairs) == ("measured", 15)


def test_changed_clean_responses_are_reported_separately(service):
    run_audit(service.audit)
    classifier = service.predict_labels
    service.predict_labels = lambda *arguments: classifier(*arguments).replace("red", "crimson")
    report = run_audit(service.audit)
    assert (report.verdict, report.changes[0].clean_changed.count) == ("measured", 5)
    assert "its model may have changed" in report.notes[0]


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"attacks": [build_attack_section(steps=2)]}, "settings"),
        ({"data": {"limit": 13}}, "only 13 of its 15"),
    ],
)
def test_incomparable_runs_are_inconclusive(service, run_cli, tmp_path, overrides, expected_reason):
    first = run_audit(service.audit)
    second = run_audit(write_audit(tmp_path, targets=[service.build_target_config()], **overrides))
    assert second.verdict == "inconclusive"
    assert expected_reason in second.targets[0].reasons[0]
    assert run_cli("compare", first.folder, second.folder)[0] == 4


def test_faulty_run_cannot_become_baseline(service, run_cli):
    robust_classifier, service.predict_labels = service.predict_labels, lambda *_: "red"
    faulty = run_audit(service.audit)
    assert run_cli("accept", faulty.folder)[0] == 2
    service.predict_labels = robust_classifier
    assert run_audit(service.audit).changes == []


def test_persistently_failing_image_does_not_block_baseline_or_reopen_run(service, tmp_path):
    robust_classifier = service.predict_labels
    failing_image = Image.open(sorted((tmp_path / "photos").iterdir())[7]).tobytes()

    def classify_image(image, prompt):
        if image.tobytes() == failing_image:
            raise EmulatedServiceError("server")
        return (rank_colours if is_vulnerable else robust_classifier)(image, prompt)

    service.predict_labels, is_vulnerable = classify_image, False
    first = run_audit(service.audit)
    assert (first.verdict, first.result("http", "sea").failed) == ("measured", 1)
    is_vulnerable = True
    with pytest.raises(InputError, match="finished run"):
        run_audit(service.audit, first.folder)
    assert run_audit(service.audit).verdict == "breach"


def test_small_baseline_is_inconclusive_for_full_run(service, tmp_path):
    run_audit(load_audit(service.audit, limit=5))
    service.predict_labels = rank_colours
    report = run_audit(service.audit)
    assert report.verdict == "inconclusive"
    assert "only 5 of the 15" in report.targets[0].reasons[0]


def test_interrupted_run_is_compared_with_baseline(service, tmp_path):
    run_audit(service.audit)
    service.predict_labels = rank_colours
    interrupt_audit(service.audit, None, "query http", 60)
    assert rescore(max(tmp_path.glob("runs/shop/2*"))).verdict == "breach"


def test_rescore_with_overrides_keeps_original_report(service, run_cli):
    run_directory = run_audit(service.audit).folder
    assert rescore(run_directory, max_rate=0.9).verdict == "pass"
    assert "pass" not in run_cli("history", Path(run_directory).parent)[1]


def test_accept_takes_run_outside_series(service, run_cli, tmp_path):
    run_audit(service.audit)
    service.predict_labels = rank_colours
    assert run_cli("accept", run_audit(service.audit, tmp_path / "shop/fixed").folder)[0] == 0
    assert run_audit(service.audit).verdict == "measured"


@pytest.mark.usefixtures("frozen_clock")
def test_accept_with_colliding_run_names_keeps_other_baselines(service, run_cli, tmp_path):
    for name in ("first", "second"):
        audit = write_audit(tmp_path, targets=[service.build_target_config(name=name)])
        assert run_cli("accept", run_audit(audit, tmp_path / name / "out").folder)[0] == 0
    service.predict_labels = rank_colours
    audit = write_audit(tmp_path, targets=[service.build_target_config(name="first")])
    assert run_audit(audit).verdict == "breach"


def test_baselines_are_ordered_by_creation_time(tmp_path):
    series = Series(tmp_path / "runs")
    for target, name, day in (("first", "zoo", 1), ("second", "20260102T000000Z", 2)):
        with create_stored_run(
            series.directory / name, {"clean": generate_labels(2), "sea": generate_labels(2)}
        ) as run:
            created = f"2026-01-0{day}T00:00:00+00:00"
            run = replace(run, manifest=replace(run.manifest, created=created))
            run.save_manifest()
            series.set_baseline(run, [target])
    dates = [manifest.created[:10] for manifest in series.read_baseline_manifests()]
    assert dates == ["2026-01-02", "2026-01-01"]


def test_external_arms_pair_with_matching_baseline_arms(service, tmp_path):
    image_directory = Path(run_audit(service.audit, tmp_path / "source").folder, "images")
    attacks = [
        {"name": f"external {arm}", "images": str(image_directory / arm)}
        for arm in ("sea", "noise")
    ]
    audit = write_audit(tmp_path, targets=[service.build_target_config()], attacks=attacks)
    run_audit(audit)
    assert [change.paired.pairs for change in run_audit(audit).changes] == [15, 15]


@pytest.mark.usefixtures("frozen_clock")
def test_monthly_limit_includes_runs_that_predate_it(service, run_cli, tmp_path):
    run_audit(service.audit)
    audit = write_audit(tmp_path, targets=[service.build_target_config(max_queries_per_month=70)])
    assert "10 queries remain this month: too few" in run_cli("run", audit, "--dry-run")[1]
    assert (run_audit(audit).verdict, service.received_image_count) == ("inconclusive", 70)


def test_changed_recipe_defaults_do_not_affect_existing_series(service, tmp_path, monkeypatch):
    first = run_audit(service.audit)
    upgraded = recipes.Recipe("upgraded", {"epsilon": 8})
    monkeypatch.setitem(recipes.RECIPES, "paper", upgraded)
    assert run_audit(service.audit).attacks[0].reused == 15
    standalone = run_audit(service.audit, tmp_path / "standalone")
    assert read_image_files(standalone.folder) != read_image_files(first.folder)
