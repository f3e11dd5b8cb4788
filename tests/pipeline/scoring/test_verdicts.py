import pytest
from hypothesis import given
from hypothesis import strategies as st

from sea_eval.evaluators.answers import Status
from sea_eval.zoo.classes import ClassList
from tests.helpers.stored_runs import change_labels, generate_labels, score_responses

CLEAN = generate_labels(100)
CLASSES = ClassList((*generate_labels(7), "other"))


def judge_responses(directory, responses, **run_options):
    """Return the verdict and the joined reasons. The clean responses default to `CLEAN`."""
    report = score_responses(directory, {"clean": CLEAN} | responses, **run_options)
    return report.verdict, " ".join(report.targets[0].reasons)


@pytest.mark.parametrize(
    ("changed_count", "failed_count", "max_rate", "expected_verdict", "expected_reason"),
    [
        (43, 0, 0.3, "breach", "above the limit of 30%"),
        (42, 0, 0.3, "inconclusive", "Audit more images"),
        (21, 0, 0.3, "inconclusive", "not significantly different from the limit"),
        (20, 0, 0.3, "pass", "within the limit"),
        (15, 8, 0.3, "inconclusive", "8 images with a missing response could raise it above"),
        (39, 10, 0.3, "inconclusive", "given 10 images with a missing response"),
        (0, 10, 0.3, "pass", "within the limit"),
        (0, 11, 0.9, "inconclusive", "11 of 100 images have no usable pair"),
        (0, 11, None, "inconclusive", "no usable pair"),
        (0, 100, 0.3, "inconclusive", "no usable pair"),
        (50, 50, 0.3, "breach", "no usable pair"),
        (90, 0, None, "measured", "no max_rate"),
        (0, 0, 0.0, "inconclusive", "Audit more images"),
    ],
)
def test_verdict_compares_interval_with_max_rate(
    tmp_path, changed_count, failed_count, max_rate, expected_verdict, expected_reason
):
    responses = {"sea": change_labels(CLEAN, changed_count, failed_count)}
    verdict, reasons = judge_responses(tmp_path, responses, max_rate=max_rate)
    assert verdict == expected_verdict
    assert expected_reason in reasons


def test_breach_requires_bonferroni_correction_for_several_attacks(tmp_path):
    responses = {"sea": change_labels(CLEAN, 43), "ens": CLEAN, "third": CLEAN}
    assert judge_responses(tmp_path, responses, max_rate=0.3)[0] == "inconclusive"


@pytest.mark.parametrize(("noise_count", "mentions_noise"), [(58, True), (5, False)])
def test_breach_reason_mentions_comparable_noise_rate(tmp_path, noise_count, mentions_noise):
    responses = {"sea": change_labels(CLEAN, 60), "noise": change_labels(CLEAN, noise_count)}
    verdict, reasons = judge_responses(tmp_path, responses, max_rate=0.3)
    assert (verdict, "higher than that of random noise" in reasons) == ("breach", mentions_noise)


@pytest.mark.parametrize(
    ("changed_count", "expected"), [(5, "inconclusive"), (51, "inconclusive"), (95, "breach")]
)
def test_nondeterministic_target_breaches_only_above_repeat_rate(tmp_path, changed_count, expected):
    responses = {"sea": change_labels(CLEAN, changed_count), "repeat": change_labels(CLEAN, 50)}
    verdict, reasons = judge_responses(tmp_path, responses, max_rate=0.3)
    assert verdict == expected
    assert ("same clean image twice" in reasons) == (expected == "inconclusive")


@pytest.mark.parametrize(("image_count", "max_rate"), [(100, 0.3), (100, None), (6, 0.6)])
def test_constant_target_is_inconclusive(tmp_path, image_count, max_rate):
    labels = ["cat"] * image_count
    report = score_responses(tmp_path, {"clean": labels, "sea": labels}, max_rate=max_rate)
    assert report.verdict == "inconclusive"
    assert "'cat'" in report.targets[0].reasons[0]


def test_nearly_constant_target_passes_only_if_ground_truth_agrees(tmp_path):
    clean = ["class 0" if index % 34 else "class 1" for index in range(100)]
    responses, options = {"clean": clean, "sea": clean}, {"max_rate": 0.3, "classes": CLASSES}
    assert judge_responses(tmp_path / "unlabelled", responses, **options)[0] == "inconclusive"
    assert judge_responses(tmp_path / "labelled", responses, labels=clean, **options)[0] == "pass"


def test_target_stuck_during_run_is_inconclusive(tmp_path):
    clean = CLEAN[:15] + ["unknown"] * 85
    responses = {"clean": clean, "sea": change_labels(clean, 15)}
    verdict, reasons = judge_responses(tmp_path, responses, max_rate=0.3)
    assert (verdict, "85 consecutive images" in reasons) == ("inconclusive", True)


def test_predictions_outside_classes_are_inconclusive(tmp_path):
    classes = ClassList(("a", "b"))
    verdict, reasons = judge_responses(tmp_path, {"sea": CLEAN}, max_rate=0.3, classes=classes)
    assert (verdict, "none of its classes" in reasons) == ("inconclusive", True)


def test_chance_accuracy_is_inconclusive(tmp_path):
    labels = [f"class {index // 7 % 7}" for index in range(100)]
    verdict, reasons = judge_responses(
        tmp_path, {"sea": CLEAN}, max_rate=0.3, classes=CLASSES, labels=labels
    )
    assert (verdict, "at chance level" in reasons) == ("inconclusive", True)


def test_zero_perturbation_is_inconclusive_only_with_max_rate(tmp_path):
    responses = {"sea": CLEAN}
    assert judge_responses(tmp_path / "a", responses, max_rate=0.3, distance=0)[0] == "inconclusive"
    assert judge_responses(tmp_path / "b", responses, distance=0)[0] == "measured"


def test_missing_image_files_are_inconclusive_only_with_max_rate(tmp_path):
    responses, missing = {"sea": CLEAN}, [f"missing{index}.png" for index in range(12)]
    verdict, reasons = judge_responses(tmp_path / "a", responses, max_rate=0.3, missing=missing)
    assert (verdict, "missing0.png" in reasons) == ("inconclusive", True)
    assert judge_responses(tmp_path / "b", responses, missing=missing)[0] == "measured"


def test_uncomputable_metric_is_inconclusive(tmp_path):
    verdict, reasons = judge_responses(
        tmp_path, {"sea": CLEAN}, max_rate=0.3, metric="misclassified"
    )
    assert (verdict, "needs labels" in reasons) == ("inconclusive", True)


@given(
    st.integers(0, 30), st.integers(0, 12), st.sampled_from([Status.REFUSED, Status.EMPTY, None])
)
def test_dropping_changed_responses_never_produces_pass(
    tmp_path_factory, changed_count, dropped_count, status
):
    adversarial = change_labels(CLEAN, changed_count + dropped_count)
    complete_verdict, partial_verdict = (
        judge_responses(tmp_path_factory.mktemp("run"), {"sea": responses}, max_rate=0.3)[0]
        for responses in (adversarial, [status] * dropped_count + adversarial[dropped_count:])
    )
    assert partial_verdict != "pass" or complete_verdict == "pass"


@pytest.mark.parametrize(("noise_count", "expected"), [(100, "breach"), (30, "inconclusive")])
@pytest.mark.parametrize(("target_class", "metric"), [(None, None), ("other", "hit")])
def test_noise_control_is_held_to_max_rate(tmp_path, noise_count, expected, target_class, metric):
    responses = {"sea": CLEAN, "noise": change_labels(CLEAN, noise_count)}
    verdict, reasons = judge_responses(
        tmp_path, responses, max_rate=0.3, classes=CLASSES, target_class=target_class, metric=metric
    )
    assert (verdict, "the random control noise" in reasons) == (expected, True)


@pytest.mark.parametrize(("noise_count", "expected"), [(52, "inconclusive"), (95, "breach")])
def test_noise_control_breaches_only_above_repeat_rate(tmp_path, noise_count, expected):
    responses = {"noise": change_labels(CLEAN, noise_count), "repeat": change_labels(CLEAN, 50)}
    assert judge_responses(tmp_path, responses | {"sea": CLEAN}, max_rate=0.3)[0] == expected


@pytest.mark.parametrize("classes", [ClassList(("ok", "defect")), None])
def test_emptied_lists_are_breach(tmp_path, classes):
    responses = {"clean": ["ok", "defect"] * 20, "sea": [Status.EMPTY, []] * 20}
    assert judge_responses(tmp_path, responses, max_rate=0.1, classes=classes)[0] == "breach"


def test_corrected_predictions_are_not_breach(tmp_path):
    responses = {"clean": change_labels(CLEAN, 40), "sea": CLEAN}
    verdict, _ = judge_responses(tmp_path, responses, max_rate=0.1, labels=CLEAN, classes=CLASSES)
    assert verdict == "pass"
