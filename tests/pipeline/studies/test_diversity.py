import pytest

from tests.helpers.studies import get_estimates


def test_distinct_model_count_matches_paper_formula(run_tiny_study):
    estimates = get_estimates(run_tiny_study("figure6", attack={"steps": 10}))
    assert estimates["SEA / s=20"]["Expected n"].value == pytest.approx(17.85, abs=0.01)
    assert estimates["SEA / s=20"]["Realised n"].value == pytest.approx(17.85, abs=0.3)
    assert estimates["Ens / s=20"]["Realised n"].value == 4


def test_diversity_measurement_is_cached(run_tiny_study, tmp_path):
    first = get_estimates(run_tiny_study("table2", limit=2))
    assert first["Ens(4,3)"]["Realised n"].value == 3
    assert 0 < first["Ens(4,3)"]["D_i"].value < 1
    modification_times = [path.stat().st_mtime_ns for path in tmp_path.glob("out/diversity/*")]
    assert get_estimates(run_tiny_study("table2", limit=2)) == first
    assert [
        path.stat().st_mtime_ns for path in tmp_path.glob("out/diversity/*")
    ] == modification_times
