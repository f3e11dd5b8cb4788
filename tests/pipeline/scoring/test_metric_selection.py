import csv

import pytest

from sea_eval import rescore
from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.scoring.regression import compare_runs
from sea_eval.zoo.classes import ClassList
from tests.helpers.stored_runs import create_stored_run, score_responses

CLASSES = ClassList(("ok", "defect"))
RARE_CLASS_HITS = {"clean": ["defect"] * 14 + ["ok"] * 186, "sea": ["ok"] * 200}


def test_targeted_attack_is_judged_by_hit(tmp_path):
    report = score_responses(
        tmp_path, RARE_CLASS_HITS, classes=CLASSES, target_class="ok", max_rate=0.2
    )
    attack, noise = report.results
    assert (attack.metric, attack.judged.count, attack.judged.total) == ("hit", 14, 14)
    assert (noise.metric, report.comparisons[0].metric) == ("label-change", "label-change")
    assert report.verdict == "breach"


@pytest.mark.parametrize(
    "run_options",
    [
        {"classes": CLASSES, "target_class": "ok", "metric": "label-change"},
        {"classes": CLASSES, "target_class": "goldfish"},
        {"classes": None, "target_class": "ok"},
    ],
    ids=["configured metric", "unknown target class", "open label set"],
)
def test_targeted_attack_is_judged_by_label_change_if_hit_does_not_apply(tmp_path, run_options):
    result = score_responses(tmp_path, RARE_CLASS_HITS, **run_options).result("shop", "sea")
    assert (result.metric, result.judged.total) == ("label-change", 200)


def test_targeted_attack_is_compared_with_baseline_by_hit(tmp_path):
    with create_stored_run(tmp_path, RARE_CLASS_HITS, classes=CLASSES, target_class="ok") as run:
        [change] = compare_runs(run, run, run.manifest.targets[0], run.manifest.rules)
    assert (change.metric, change.paired.pairs) == ("hit", 14)


@pytest.mark.parametrize("classes", [CLASSES, None])
@pytest.mark.parametrize(("metric", "expected"), [("strict", "inconclusive"), (None, "breach")])
def test_strict_is_refused_if_responses_list_every_class(tmp_path, classes, metric, expected):
    clean = [["ok", "defect"], ["defect", "ok"]] * 30
    responses = {"clean": clean, "sea": [ranking[::-1] for ranking in clean]}
    with create_stored_run(tmp_path, responses, classes=classes, metric=metric, max_rate=0.1):
        pass
    report = rescore(tmp_path)
    assert report.verdict == expected
    assert ("'strict' cannot detect" in report.targets[0].reasons[0]) == (metric == "strict")
    assert not any("strict" in result.rates for result in report.results)
    summary = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert METRICS["strict"].display_name not in summary
    rows = csv.DictReader((tmp_path / "answers.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {row["strict"] for row in rows} == {""}
