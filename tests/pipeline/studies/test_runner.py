"""End-to-end tests of studies, on tiny models."""

import csv

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from sea_eval.cli.app import app
from sea_eval.errors import InputError
from sea_eval.pipeline.studies.config import get_study_titles, load_study
from tests.helpers.studies import (
    IMAGE_COUNT,
    build_emulated_targets,
    build_local_target,
    build_pool,
    get_estimates,
)


def assert_output_files(result, name):
    column = {"table2": "D_c", "figure6": "Realised n", "figure7": "Realised n"}.get(name, "Mean")
    with (result.directory / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["cell"]: row for row in csv.DictReader(file) if row["column"] == column}
    for cell, estimates in get_estimates(result).items():
        assert float(rows[cell]["value"]) == estimates[column].value
    assert rows.keys() == get_estimates(result).keys() | result.results.differences.keys()
    assert get_study_titles()[name] in (result.directory / "table.md").read_text(encoding="utf-8")
    with Image.open(result.directory / "plot.png") as plot:
        red, _, blue = np.asarray(plot.convert("RGB"), int).transpose(2, 0, 1)
    assert (blue - red > 100).any()  # the first series color is present


@pytest.mark.parametrize("name", get_study_titles())
def test_built_in_study_runs_at_small_scale(run_tiny_study, name):
    assert_output_files(run_tiny_study(name, limit=2), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", get_study_titles())
def test_built_in_study_runs_with_paper_grid(run_tiny_study, name):
    assert_output_files(
        run_tiny_study(name, "paper", limit=1, attack={"steps": 1 + (name == "table2")}), name
    )


@pytest.mark.parametrize("name", ["table5", "table6"])
def test_hosted_study_counts_label_changes_and_queries_once(
    run_tiny_study, emulators, data_section, name
):
    del data_section["labels"]
    targets = build_emulated_targets(name, emulators)
    result = run_tiny_study(name, "paper", targets=targets)
    for estimates in get_estimates(result).values():
        # The attack changes the dominant color unless its margin exceeds twice ε.
        assert [estimates[target["name"]].value for target in targets] == pytest.approx(
            [200 / 3] * 2
        )
    first_row = result.tables[0].rows[0]
    assert f"[{load_study(name).config.published.rows[first_row[0]][0]}]" in str(first_row)
    run_tiny_study(name, "paper", targets=targets)
    # Clean, two attacks, noise and the repeat.
    assert [emulators[target["kind"]].received_image_count for target in targets] == [
        5 * IMAGE_COUNT
    ] * 2


def test_study_at_query_limit_is_partial_and_resumes(run_tiny_study, emulators):
    stopped = run_tiny_study(
        "table6", "paper", targets=build_emulated_targets("table6", emulators, max_queries=12)
    )
    assert stopped.results.stop_reasons
    assert stopped.tables[0].title.endswith("partial")
    done = run_tiny_study(
        "table6", "paper", targets=build_emulated_targets("table6", emulators, max_queries=99)
    )
    assert not done.results.stop_reasons
    assert emulators["qwen"].received_image_count == 5 * IMAGE_COUNT


def test_run_study_rejects_missing_checkpoints_unless_skipped(run_tiny_study, tmp_path):
    options = {"targets": [build_local_target("tiny"), "HGD"]}
    options["attack"] = {"surrogates": [*build_pool(3), "folder:resnet_v2_152"]}
    with pytest.raises(InputError, match=r"denoise_res_015.*--skip-missing"):
        run_tiny_study("table1", **options)
    assert not (tmp_path / "out").exists()
    result = run_tiny_study("table1", skip_missing=True, **options)
    assert [row[:2] for row in result.tables[0].rows] == [
        ["Ens(4,3)", "3, 3"],
        ["SEA(4,3)", "3, 3"],
    ]
    assert "folder:hgd, folder:resnet_v2_152" in result.notes[0]
    assert "Ens(4,4)" in result.notes[1]


def test_study_command_runs_custom_file(tmp_path, data_section, monkeypatch):
    (tmp_path / "custom").mkdir()
    format_model = (
        'model = "python:tests.helpers.tiny:{}", classes = ["red", "green", "blue"]'.format
    )
    lines = [
        'title = "Costs in $ and [red]$"',
        "data.size = 16",
        f'targets = [{{ name = "t", kind = "local", {format_model("target")} }}]',
        f"attack.surrogates = [{{ {format_model('a')} }}, {{ {format_model('b')} }}]",
        'grid.steps = { "Größe" = { steps = 1 }, "=long $^$" = { steps = 2 } }',
    ]
    (tmp_path / "custom/study.toml").write_text("\n".join(lines), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    command = ["study", "custom/study.toml", "--images", "photos", "--labels", "labels.csv"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0
    assert "Costs in $ and [red]$" in result.output
    text = (tmp_path / "studies/study-paper/table.csv").read_text(encoding="utf-8-sig")
    assert "Größe,Mean" in text
    assert "'=long $^$,Mean" in text
