"""Test whether the attack success rate increased since an earlier run, paired by image."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from sea_eval.pipeline.config.arm_names import CLEAN
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.metric_selection import select_arm_metrics
from sea_eval.pipeline.scoring.metrics import (
    LabelChange,
    PredictionPair,
    SemanticChange,
)
from sea_eval.pipeline.scoring.outcomes import iter_outcomes
from sea_eval.pipeline.scoring.predictions import Prediction, TargetPrompt, list_target_prompts
from sea_eval.pipeline.scoring.results import BaselineChange
from sea_eval.pipeline.scoring.statistics import (
    Rate,
    apply_holm_correction,
    compute_mcnemar_p_value,
    compute_paired_difference,
)
from sea_eval.pipeline.scoring.verdicts import MAX_UNUSABLE_FRACTION
from sea_eval.pipeline.storage.manifest import Arm, TargetRecord
from sea_eval.pipeline.storage.run_directory import StoredRun

REGRESSION_SIGNIFICANCE_LEVEL = 0.01
MIN_BASELINE_COVERAGE = 0.5  # the fraction of a run's scored images that the baseline must have

# Each image variant's cache key, its success under the judged metric, and the clean prediction.
# Cache keys are equal across runs if the image, its label and the attack are equal.
_ScoredImages = list[tuple[bytes, bool | None, Prediction]]


def compare_runs(
    baseline: StoredRun, run: StoredRun, target: TargetRecord, config: ScoringConfig
) -> Iterator[BaselineChange]:
    """Compare a target's judged rates in two runs.

    Args:
        baseline: The earlier run.
        run: The current run.
        target: A target of `run`. Its judged metric and source classes are applied to both runs.
        config: The `[scoring]` configuration, applied to both runs.

    Yields:
        One row per prompt and attack of `run`, not yet tested for significance. Pass the rows of
        all targets to `mark_regressions` together.
    """
    baseline_target = next(
        (record for record in baseline.manifest.targets if record.name == target.name), None
    )
    baseline_arms = {arm.key: arm for arm in baseline.manifest.attacks}
    for target_prompt in list_target_prompts(target):
        prompt, arm_metrics = target_prompt.prompt, select_arm_metrics(run, target_prompt)
        for arm in run.manifest.attacks:
            metric = arm_metrics[arm.name]
            row = BaselineChange(
                target.name, target_prompt.prompt_name, arm.name, metric, baseline.directory.name
            )
            if baseline_target is None or prompt not in baseline_target.prompts:
                yield replace(row, obstacle="that run did not query this target with this prompt")
            elif arm.key not in baseline_arms:
                yield replace(row, obstacle="the attack's settings, seed or weights differ")
            else:
                baseline_prompt = TargetPrompt(
                    replace(baseline_target, source_classes=target.source_classes), prompt
                )
                yield _compare_images(
                    row,
                    _list_scored_images(
                        baseline, baseline_prompt, baseline_arms[arm.key], metric, config
                    ),
                    _list_scored_images(run, target_prompt, arm, metric, config),
                    (SemanticChange if metric == "semantic" else LabelChange)(
                        target_prompt, config
                    ),
                )


def mark_regressions(rows: list[BaselineChange]) -> list[BaselineChange]:
    """Return `rows` with `p_rise` and `rose` set on the comparable ones.

    The test is the one-sided exact McNemar test, Holm-corrected over all comparable rows.
    """
    p_values = {
        index: compute_mcnemar_p_value(row.paired.only_first, row.paired.only_second, "greater")
        for index, row in enumerate(rows)
        if row.paired
    }
    adjusted = dict(zip(p_values, apply_holm_correction(list(p_values.values())), strict=True))
    return [
        replace(row, p_rise=adjusted[index], rose=adjusted[index] <= REGRESSION_SIGNIFICANCE_LEVEL)
        if index in adjusted
        else row
        for index, row in enumerate(rows)
    ]


def _list_scored_images(
    run: StoredRun, target_prompt: TargetPrompt, arm: Arm, metric: str, config: ScoringConfig
) -> _ScoredImages:
    return [
        (
            bytes.fromhex(outcome.variants[arm.name].cache_key),
            outcome.successes[arm.name].get(metric),
            # Only the top-1 label, because the images of both runs are held in memory.
            Prediction(
                top1_label=outcome.predictions[CLEAN].top1_label,
                top1_label_keys=outcome.predictions[CLEAN].top1_label_keys,
            ),
        )
        for outcome in iter_outcomes(run, target_prompt, config, only_arm=arm.name)
        if arm.name in outcome.variants and not outcome.get_missing_reason(arm.name)
    ]


def _compare_images(
    row: BaselineChange,
    baseline_images: _ScoredImages,
    images: _ScoredImages,
    drift_metric: LabelChange,
) -> BaselineChange:
    """Complete `row` from the images of both runs. `drift_metric` compares clean predictions."""
    unpaired = {cache_key: (success, clean) for cache_key, success, clean in baseline_images}
    baseline_count = len(unpaired)
    matches = [
        (success, clean, *unpaired.pop(cache_key))
        for cache_key, success, clean in images
        if cache_key in unpaired
    ]
    pair_counts = Counter(
        (success, baseline_success)
        for success, _, baseline_success, _ in matches
        if success is not None and baseline_success is not None
    )
    if not pair_counts or len(unpaired) > MAX_UNUSABLE_FRACTION * baseline_count:
        return replace(
            row,
            obstacle=f"only {len(matches)} of its {baseline_count} scored images are scored in"
            " this run too"
            if unpaired
            else f"it has no rate for metric {row.metric!r}",
        )
    if len(matches) < MIN_BASELINE_COVERAGE * len(images):  # too few pairs to detect an increase
        return replace(
            row,
            obstacle=f"it has only {len(matches)} of the {len(images)} images scored in this run",
        )
    clean_changes = drift_metric.evaluate_batch(
        [PredictionPair(baseline_clean, clean) for _, clean, _, baseline_clean in matches]
    )
    both, total = pair_counts[True, True], pair_counts.total()
    return replace(
        row,
        before=Rate.from_counts(both + pair_counts[False, True], total),
        now=Rate.from_counts(both + pair_counts[True, False], total),
        paired=compute_paired_difference(pair_counts),
        clean_changed=Rate.from_counts(clean_changes.count(True), len(matches)),
    )
