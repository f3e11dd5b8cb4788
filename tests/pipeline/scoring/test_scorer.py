from copy import deepcopy

from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.scorer import ScoringOptions, score_run
from tests.helpers.stored_runs import change_labels, create_stored_run, generate_labels

RESPONSES = {"clean": generate_labels(50), "sea": change_labels(generate_labels(50), 5)}


def test_score_run_applies_options_without_modifying_manifest(tmp_path):
    config = ScoringConfig(label_threshold=0.5)
    options = ScoringOptions(config, max_rate=0.0, metric="strict", notes=("A note.",))
    with create_stored_run(tmp_path, RESPONSES, max_rate=0.5) as run:
        original_manifest = deepcopy(run.manifest)
        report = score_run(run, options)
        assert (report.verdict, report.result("shop", "sea").metric) == ("breach", "strict")
        assert (report.rules, report.notes) == (config, ["A note."])
        assert run.manifest == original_manifest
        assert score_run(run).verdict == "pass"


def test_score_run_does_not_open_baseline_when_disabled(tmp_path):
    with create_stored_run(tmp_path, RESPONSES, baseline="deleted") as run:
        assert score_run(run, ScoringOptions(use_baselines=False)).changes == []
