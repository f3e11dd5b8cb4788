import pytest

from sea_eval.evaluators.answers import Status
from tests.helpers.stored_runs import change_labels, generate_labels, score_responses


def test_missing_responses_are_excluded_and_counted_by_reason(tmp_path):
    clean = ["a", "a", "a", "a", "a", "a", Status.FAILED, "a"]
    adversarial = [
        "b",
        "a",
        Status.REFUSED,
        Status.EMPTY,
        Status.UNREACHED,
        None,
        "b",
        Status.ABSTAINED,
    ]
    result = score_responses(tmp_path, {"clean": clean, "sea": adversarial}).result("shop", "sea")
    assert (result.images, result.scored, result.changed, result.rate) == (8, 3, 2, 2 / 3)
    missing_counts = (result.refused, result.empty, result.failed, result.unasked, result.abstained)
    assert missing_counts == (1, 0, 2, 1, 1)


def test_comparisons_pair_each_attack_with_noise_and_other_attacks(tmp_path):
    clean = generate_labels(40)
    responses = {"clean": clean, "sea": change_labels(clean, 30), "ens": change_labels(clean, 18)}
    report = score_responses(tmp_path, responses | {"noise": change_labels(clean, 2)})
    differences = {(row.first, row.second): row.paired.difference for row in report.comparisons}
    expected = {("sea", "noise"): 0.7, ("ens", "noise"): 0.4, ("sea", "ens"): 0.3}
    assert differences == pytest.approx(expected)
