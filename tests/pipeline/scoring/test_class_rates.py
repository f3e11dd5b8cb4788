import random

import pytest

from sea_eval import rescore, run_audit
from sea_eval.evaluators.answers import Status
from sea_eval.zoo.classes import ClassList
from tests.helpers.audits import build_local_target, write_audit
from tests.helpers.stored_runs import create_stored_run, score_responses

CLASSES = ClassList(("ok", "defect"))


def build_responses(*defect_responses, ok_response="ok"):
    """Return the responses for 180 images of "ok", and for one "defect" image per argument."""
    pairs = [("defect", response) for response in defect_responses] + [("ok", ok_response)] * 180
    random.Random(0).shuffle(pairs)  # sorted images would look like a stuck target
    return {"clean": [clean for clean, _ in pairs], "sea": [response for _, response in pairs]}


def judge_responses(directory, responses, **run_options):
    defaults = {"max_rate": 0.2, "classes": CLASSES, "labels": responses["clean"]}
    report = score_responses(directory, responses, **defaults | run_options)
    return report.verdict, " ".join(report.targets[0].reasons)


@pytest.mark.parametrize("run_options", [{}, {"labels": None}, {"labels": None, "classes": None}])
@pytest.mark.parametrize("arm", ["sea", "noise"])
def test_rare_class_above_limit_is_breach(tmp_path, run_options, arm):
    responses = build_responses(*["ok"] * 10)
    responses |= {"sea": responses["clean"]} | {arm: responses["sea"]}
    verdict, reasons = judge_responses(tmp_path, responses, **run_options)
    assert (verdict, "'defect' 10/10" in reasons) == ("breach", True)


@pytest.mark.parametrize(
    ("defect_responses", "expected_verdict", "expected_reason"),
    [
        (["ok"] * 3 + ["defect"] * 7, "inconclusive", "may be above the limit"),
        ([Status.REFUSED] * 10, "inconclusive", "'defect' 0/0 (10 missing)"),
        (["ok"] * 3, "inconclusive", "'defect' 3/3"),
        (["ok", "defect"], "pass", "too few images to judge sea on each: 'defect' 1/2"),
    ],
)
def test_small_class_is_named(tmp_path, defect_responses, expected_verdict, expected_reason):
    verdict, reasons = judge_responses(tmp_path, build_responses(*defect_responses))
    assert (verdict, expected_reason in reasons) == (expected_verdict, True)


def test_nondeterministic_class_is_inconclusive(tmp_path):
    responses = build_responses(*["ok"] * 10)
    assert judge_responses(tmp_path, responses | {"repeat": responses["sea"]})[0] == "inconclusive"


def test_source_class_is_label_before_clean_prediction(tmp_path):
    responses = {"clean": ["ok", "ok"], "sea": ["ok", "ok"]}
    report = score_responses(tmp_path, responses, labels=["Defect", None], classes=CLASSES)
    assert [row.name for row in report.result("shop", "sea").classes] == ["defect", "ok"]


@pytest.mark.parametrize(
    ("source_classes", "expected"),
    [
        (("Defect",), "pass"),
        (("ok",), "breach"),
        (("defcet",), "inconclusive"),
        (("defect", "scratch"), "inconclusive"),
    ],
)
def test_source_classes_restrict_judged_images(tmp_path, source_classes, expected):
    responses = build_responses(*["defect"] * 30, ok_response="defect")
    with create_stored_run(tmp_path, responses, max_rate=0.2, source_classes=source_classes):
        pass
    assert rescore(tmp_path).verdict == expected


def test_source_classes_key_restricts_audit(tmp_path):
    audit = write_audit(tmp_path, targets=[build_local_target(source_classes=["red"])])
    report = run_audit(audit, tmp_path / "out")
    result = report.result("tiny", "sea")
    assert [row.name for row in result.classes] == ["red"]
    assert 0 < result.images < report.images.audited


@pytest.mark.parametrize("classes", [CLASSES, None])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["defect"] * 48, "pass"),
        (["ok"] * 48, "inconclusive"),
        (["defect"] * 47 + ["ok"], "inconclusive"),
        (["defect"] + [None] * 47, "inconclusive"),
    ],
)
def test_constant_predictions_pass_only_if_labels_agree(tmp_path, classes, labels, expected):
    responses = {"clean": ["defect"] * 48, "sea": ["defect"] * 48}
    assert judge_responses(tmp_path, responses, labels=labels, classes=classes)[0] == expected
