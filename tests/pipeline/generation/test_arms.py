import pytest

from sea_eval import run_audit
from tests.helpers.audits import build_attack_section, write_audit


def test_each_epsilon_has_a_noise_control(tmp_path):
    attacks = [build_attack_section(), build_attack_section(name="weak", epsilon=4)]
    report = run_audit(write_audit(tmp_path, attacks=attacks), tmp_path / "out")
    pairs = {(row.first, row.second) for row in report.comparisons}
    assert pairs == {("sea", "noise"), ("weak", "noise-4"), ("sea", "weak")}


@pytest.mark.parametrize(("target_class", "expected_count"), [("blue", 8), ("random", 12)])
def test_targeted_attack_reports_hit_rate(tmp_path, target_class, expected_count):
    audit = write_audit(
        tmp_path, attacks=[build_attack_section(targeted=True, target_class=target_class)]
    )
    hit_rate = run_audit(audit, tmp_path / "out").result("tiny", "sea").rates["hit"]
    assert (hit_rate.count, hit_rate.total) == (expected_count, expected_count)
