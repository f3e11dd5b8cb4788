"""The built-in study files and the study loader. No study is run."""

import re
from pathlib import Path

import pytest

from sea_eval.attackers.settings import AttackSettings
from sea_eval.errors import InputError
from sea_eval.pipeline.studies.config import SCALES, get_study_titles, load_study
from sea_eval.pipeline.studies.grid import build_cells, find_compared_pairs
from sea_eval.pipeline.studies.resolution import expand_target, resolve_cell_settings
from sea_eval.pipeline.studies.runner import prepare_study
from sea_eval.zoo.models import describe_missing_files

STUDY_NAMES = list(get_study_titles())


def resolve_cells(name, scale):
    """Return each cell's surrogates and attack settings, by cell name."""
    cells = build_cells(load_study(name, scale).config)
    return {cell.name: (cell.surrogates, resolve_cell_settings(cell)) for cell in cells}


def test_built_in_studies_cover_all_paper_experiments():
    figures = [f"figure{number}" for number in (2, 3, 5, 6, 7, 8, 9)]
    assert [*(f"table{number}" for number in range(1, 16)), *figures, "epsilon"] == STUDY_NAMES
    assert len(set(get_study_titles().values())) == len(STUDY_NAMES)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", STUDY_NAMES)
def test_built_in_study_has_distinct_cells_and_valid_comparisons(name, scale):
    config = load_study(name, scale).config
    cells = build_cells(config)
    settings = resolve_cells(name, scale)
    attacks = {(str(settings[cell.name]), cell.attack.get("batch_size")) for cell in cells}
    assert len(attacks) == len(cells)
    compared = {label for first, _ in find_compared_pairs(config, cells) for label in first.labels}
    used = {label for cell in cells for label in cell.labels}
    assert {first for first, _ in config.compare} & used <= compared


def test_small_scale_requires_no_checkpoint_or_hosted_target():
    models = set()
    for name in STUDY_NAMES:
        config = load_study(name, "small").config
        if config.measure != "models":
            targets = [expand_target(entry) for entry in config.targets + config.side_targets]
            assert {target["kind"] for target in targets} <= {"local", "local-vlm"}
            models |= {entry["model"] for cell in build_cells(config) for entry in cell.surrogates}
    assert not any(map(describe_missing_files, models))


@pytest.mark.parametrize("name", [name for name in STUDY_NAMES if name.startswith("table")])
def test_published_rows_match_cells_and_means(name):
    config = load_study(name).config
    assert set(config.published.rows) == {cell.name for cell in build_cells(config)}
    for cell in config.published.rows:
        values = config.published.get_row(cell)
        if "Mean" in values and set(config.targets) <= values.keys():
            mean = sum(values[target] for target in config.targets) / len(config.targets)
            assert mean == pytest.approx(values["Mean"], abs=0.11), cell


def test_figure_studies_have_no_published_values():
    plots = [name for name in STUDY_NAMES if not name.startswith("table")]
    assert not any(load_study(name).config.published.rows for name in plots)


@pytest.mark.parametrize(("scale", "per_step", "pool_size"), [("paper", 4, 20), ("small", 2, 5)])
def test_same_attack_has_equal_settings_across_studies(scale, per_step, pool_size):
    pool, settings = sea = resolve_cells("table3", scale)["MI / SEA"]
    assert (len(pool), settings) == (
        pool_size,
        AttackSettings(per_step=per_step).resolve_for_pool(pool_size),
    )
    assert resolve_cells("table4", scale)["MI / SEA"] == sea
    assert resolve_cells("figure3", scale)[f"MI / SEA / m={per_step}"] == sea
    assert resolve_cells("figure5", scale)[f"s={pool_size}"] == sea
    assert (
        resolve_cells("figure2", scale)[f"m={per_step}"]
        == resolve_cells("table3", scale)["MI / Ens"]
    )


@pytest.mark.parametrize("scale", SCALES)
def test_cell_label_matches_pool_size_and_selection(scale):
    match_count = 0
    for name in STUDY_NAMES:
        for cell, (pool, settings) in resolve_cells(name, scale).items():
            if match := re.search(r"(Ens|SEA)\((\d),(\d)\)", cell):
                match_count += 1
                assert (len(pool), settings.per_step) == (int(match[2]), int(match[3]))
                assert settings.selection == {"Ens": "fixed", "SEA": "random"}[match[1]]
    assert match_count


def test_table15_extends_base_pool_of_three_models():
    cells = resolve_cells("table15", "paper")
    base_pool = cells.pop("Ens")[0]
    names = {entry["model"] for entry in base_pool}
    assert names == {f"timm:{name}.tv_in1k" for name in ("resnet101", "densenet161", "vgg11")}
    assert all(pool[1:] == base_pool for pool, _ in cells.values())


@pytest.mark.parametrize(
    ("raw_name", "name"),
    [("Table 3", "table3"), ("table-3", "table3"), ("fig5", "figure5"), ("Fig. 5", "figure5")],
)
def test_load_study_normalizes_name(raw_name, name):
    assert load_study(raw_name).name == name


def test_user_keys_apply_at_both_scales(tmp_path):
    path = tmp_path / "custom.toml"
    text = 'extends = "Table 3"\nattack.per_step = 3\n[grid.Technique]\nPGN = false\n'
    path.write_text(text + 'Both = { techniques = ["di", "ti"] }', encoding="utf-8")
    cells = resolve_cells(str(path), "paper")
    assert "PGN / SEA" not in cells
    assert len(cells["Both / SEA"][1].techniques) == 2
    small = resolve_cells(str(path), "small")
    assert "PGN / SEA" not in small
    assert (len(small["MI / SEA"][0]), small["MI / SEA"][1].per_step) == (5, 3)


def test_example_study_is_valid():
    example = Path(__file__).parents[3] / "examples/own_study.toml"
    study = prepare_study(str(example)).resolved
    step_sizes = [study.build_attack(cell).settings.step_size for cell in study.cells]
    assert step_sizes == [1.6, 4, 8] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "grid is missing"),
        ("extends = 'table33'", "did you mean 'table3'"),
        ("titel = 'x'\ngrid.a.A = {}", "did you mean 'title'"),
        ("grid.a.A = 3", "grid.a.A"),
        ("grid.a.A = {}\ngrid.b.a = {}", "must be unique"),
        ("grid.a.A = {steps = 1}\ngrid.b.B = {steps = 2}", "2 axes set steps"),
        ("grid.a.A = {seed = 1}", "seed is not allowed"),
        ("grid.a.A = {stepz = 1}", "cell 'A'.*did you mean 'steps'"),
        ("grid.a.A = {limit = 0}", "limit must be"),
        ("grid.a.A = {first = 9}", "exceeds the 5"),
        ("grid.a.A = {surrogates = 'smal'}", "did you mean 'small'"),
        ("compare = [['SEA', 'Enz']]\ngrid.a = {SEA = {}, Ens = {}}", "did you mean 'Ens'"),
        ("compare = [['A', 'B']]\ngrid.a.A = {}\ngrid.b.B = {}", "one axis"),
        ("skip = ['A']\ngrid.a.A = {}", "no cell is selected"),
        ("targets = ['Vit']\ngrid.a.A = {}", "did you mean 'ViT-B'"),
        (
            "grid.a.A = {}\npublished = {columns = ['Mean'], rows.A = [1, 2]}",
            "one value per column",
        ),
    ],
)
def test_prepare_study_reports_invalid_file(tmp_path, text, message):
    path = tmp_path / "custom.toml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        prepare_study(str(path))


def test_enum_values_are_case_insensitive(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text("measure = 'Models'\nsuccess = 'Hit '\ngrid.a.A = {}", encoding="utf-8")
    study = load_study(str(path)).config
    assert (study.measure, study.success) == ("models", "hit")


def test_small_scale_requires_small_section(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text("grid.a.A = {}", encoding="utf-8")
    with pytest.raises(InputError, match=r"no \[small\]"):
        load_study(str(path), "small")
