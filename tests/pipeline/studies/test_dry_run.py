import pytest

from sea_eval.attackers.settings import AttackSettings
from sea_eval.pipeline.studies.dry_run import count_passes, plan_study
from sea_eval.pipeline.studies.runner import prepare_study
from tests.helpers.studies import build_emulated_targets, build_pool


def test_plan_study_lists_files_queries_and_time_without_side_effects(
    data_section, emulators, tmp_path
):
    targets = [*build_emulated_targets("table5", emulators), "RS"]
    overrides = {"data": data_section, "targets": targets, "attack": {"surrogates": build_pool(4)}}
    table, notes = plan_study(
        prepare_study("table5", "paper", overrides).resolved, tmp_path / "out"
    )
    assert [row[:3] for row in table.rows] == [["Ens(4,3)", "9", "30"], ["SEA(4,3)", "9", "30"]]
    for expected in ("noise_0.50/checkpoint.pth.tar", "45 queries", "would take about"):
        assert any(expected in note for note in notes)
    assert not emulators["google"].log
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "passes_per_step"),
    [
        ({}, 2),
        ({"techniques": ["pgn"]}, 80),
        ({"techniques": ["ghost", "si"]}, 10),
        ({"strategy": "svre"}, 12),
        ({"strategy": "cwa", "targeted": True}, 4),
    ],
)
def test_count_passes_accounts_for_techniques_and_strategies(overrides, passes_per_step):
    assert count_passes(AttackSettings(per_step=2, **overrides), 5) == 10 * passes_per_step
