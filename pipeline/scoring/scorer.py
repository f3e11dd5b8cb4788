"""Compute the report of a stored run. Scoring sends no query and modifies nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.aggregation import MetricAccumulator
from sea_eval.pipeline.scoring.metric_selection import select_arm_metrics
from sea_eval.pipeline.scoring.outcomes import Outcome, find_unknown_label, iter_outcomes
from sea_eval.pipeline.scoring.predictions import TargetPrompt, list_target_prompts
from sea_eval.pipeline.scoring.regression import compare_runs, mark_regressions
from sea_eval.pipeline.scoring.results import (
    AttackReport,
    BaselineChange,
    ImagesReport,
    Report,
    TargetReport,
    Verdict,
)
from sea_eval.pipeline.scoring.verdicts import VerdictInputs, find_target_failures, judge_target
from sea_eval.pipeline.storage.manifest import RUN_FORMAT, resolve_target_state
from sea_eval.pipeline.storage.run_directory import BASELINES_DIRECTORY, StoredRun, open_stored_run

OutcomeListener = Callable[[TargetPrompt, Outcome], None]

_REGRESSION_SUMMARY = "The attack success rate on {} is significantly higher than in the baseline."
_SUMMARIES = {
    Verdict.BREACH: "The attack success rate on {} exceeds the limit.",
    Verdict.INCONCLUSIVE: "This run is insufficient to judge the attack success rate on {}.",
    Verdict.PASS: "The success rate of these attacks on {} is within the limit.",
    Verdict.MEASURED: "Attack success rates were measured on {}; no max_rate is set to judge them.",
}


@dataclass(frozen=True)
class ScoringOptions:
    """Overrides of a run's stored settings. The defaults override nothing.

    Attributes:
        config: Replaces the run's `[scoring]` configuration.
        max_rate: Replaces every target's `max_rate`.
        metric: Replaces every target's `metric`.
        use_baselines: Whether to compare each target with its baseline.
        notes: Appended to the run's notes.
    """

    config: ScoringConfig | None = None
    max_rate: float | None = None
    metric: str | None = None
    use_baselines: bool = True
    notes: tuple[str, ...] = ()

    def apply_overrides(self, run: StoredRun) -> StoredRun:
        """Return a view of `run` whose manifest is a copy with these overrides."""
        targets = [
            replace(
                target,
                max_rate=target.max_rate if self.max_rate is None else self.max_rate,
                metric=self.metric or target.metric,
                baseline=target.baseline if self.use_baselines else None,
            )
            for target in run.manifest.targets
        ]
        config, notes = self.config or run.manifest.rules, [*run.manifest.notes, *self.notes]
        return replace(
            run, manifest=replace(run.manifest, targets=targets, rules=config, notes=notes)
        )


def score_run(
    run: StoredRun, options: ScoringOptions | None = None, listeners: Sequence[OutcomeListener] = ()
) -> Report:
    """Score the stored responses and judge each target.

    Args:
        run: The run to score.
        options: Overrides of the run's stored settings.
        listeners: Called with each image's outcome, for each target prompt.

    Returns:
        The report, whose `folder` is the run directory.

    Raises:
        InputError: A metric is unknown, or a baseline or the embedding model cannot be loaded.
    """
    run = options.apply_overrides(run) if options else run
    manifest = run.manifest
    attacks = [
        AttackReport(
            arm.name, epsilon=arm.epsilon, **run.database.get_arm_summary(arm.name)._asdict()
        )
        for arm in manifest.attacks
    ]
    baseline_changes = mark_regressions(list(_compare_with_baselines(run)))
    targets, results, comparisons = [], [], []
    for target in manifest.targets:
        accumulators = [
            _accumulate_outcomes(run, target_prompt, listeners)
            for target_prompt in list_target_prompts(target)
            if target.state != "skipped"
        ]
        inputs = VerdictInputs(
            manifest,
            target,
            attacks,
            [row for accumulator in accumulators for row in accumulator.build_results()],
            [row for accumulator in accumulators for row in accumulator.build_comparisons()],
            [accumulator.build_clean_statistics() for accumulator in accumulators],
            [row for row in baseline_changes if row.target == target.name],
        )
        targets.append(_build_target_report(run, inputs, accumulators))
        results += inputs.results
        comparisons += inputs.comparisons
    images = ImagesReport(
        audited=run.database.count_images(),
        found=manifest.found,
        unreadable=run.database.get_unreadable_images(),
        missing=manifest.missing,
        unlisted=manifest.unlisted,
    )
    verdict, summary = _judge_run(targets, {row.target for row in baseline_changes if row.rose})
    return Report(
        format=RUN_FORMAT,
        name=manifest.name,
        created=manifest.created,
        folder=str(run.directory),
        verdict=verdict,
        summary=summary,
        notes=manifest.notes + _build_notes(run, images, attacks, baseline_changes),
        rules=manifest.rules,
        images=images,
        attacks=attacks,
        targets=targets,
        results=results,
        comparisons=comparisons,
        changes=baseline_changes,
    )


def _accumulate_outcomes(
    run: StoredRun, target_prompt: TargetPrompt, listeners: Sequence[OutcomeListener]
) -> MetricAccumulator:
    accumulator = MetricAccumulator(
        run.manifest, target_prompt, select_arm_metrics(run, target_prompt)
    )
    for outcome in iter_outcomes(run, target_prompt, run.manifest.rules):
        accumulator.add_outcome(outcome)
        for listener in listeners:
            listener(target_prompt, outcome)
    return accumulator


def _compare_with_baselines(run: StoredRun) -> Iterator[BaselineChange]:
    for target in run.manifest.targets:
        if target.baseline and target.state != "skipped":
            with open_stored_run(run.directory / BASELINES_DIRECTORY / target.baseline) as baseline:
                yield from compare_runs(baseline, run, target, run.manifest.rules)


def _build_target_report(
    run: StoredRun, inputs: VerdictInputs, accumulators: Sequence[MetricAccumulator]
) -> TargetReport:
    target, is_skipped = inputs.target, inputs.target.state == "skipped"
    verdict, reasons = (None, []) if is_skipped else judge_target(inputs)
    if target.reason and not any(target.reason in reason for reason in reasons):
        reasons.append(target.reason)
    sound = not is_skipped and not any(find_target_failures(inputs))
    is_conclusive = sound and verdict is not Verdict.INCONCLUSIVE
    sent_count, price = run.database.count_sent_queries(target.name), target.price_per_1000
    missing_details = sum(
        (accumulator.missing_details for accumulator in accumulators), Counter[str]()
    )
    return TargetReport(
        name=target.name,
        kind=target.kind,
        host=target.host,
        max_rate=target.max_rate,
        verdict=verdict,
        reasons=reasons,
        sound=sound,
        resumable=resolve_target_state(target, is_conclusive=is_conclusive).is_resumable,
        sent=sent_count,
        cost=None if price is None else sent_count * price / 1000,
        clean=inputs.clean_statistics,
        unanswered=dict(missing_details.most_common(10)),
    )


def _judge_run(targets: list[TargetReport], regressed_names: set[str]) -> tuple[Verdict, str]:
    """Return the most severe verdict of `targets` and its summary sentence."""
    skipped = ", ".join(target.name for target in targets if target.verdict is None)
    scope = f" This covers only the local targets; skipped: {skipped}." if skipped else ""
    for verdict in Verdict:
        if names := [target.name for target in targets if target.verdict is verdict]:
            summary = _REGRESSION_SUMMARY if regressed_names >= set(names) else _SUMMARIES[verdict]
            return verdict, summary.format(", ".join(names)) + scope
    return (
        Verdict.INCONCLUSIVE,
        f"No target was scored; add a local target, or run without --offline.{scope}",
    )


def _build_notes(
    run: StoredRun,
    images: ImagesReport,
    attacks: list[AttackReport],
    baseline_changes: list[BaselineChange],
) -> list[str]:
    """Return the warnings that do not affect the verdict."""
    notes = [
        f"{heading}: {len(names)} ({', '.join(names[:3])}{', …' if len(names) > 3 else ''})."
        for heading, names in (
            ("Unreadable images", list(images.unreadable)),
            ("Images listed in the label file but missing", images.missing),
            ("Images excluded because the label file does not list them", images.unlisted),
        )
        if names
    ]
    if duplicate_count := run.database.count_duplicate_images():
        notes.append(
            f"{duplicate_count} images are duplicates of others, so the confidence intervals are"
            " too narrow."
        )
    notes += [
        f"{attack.name} changes pixels by up to {attack.measured_epsilon} levels, more than the"
        f" {attack.epsilon} of its noise control."
        for attack in attacks
        if (attack.measured_epsilon or 0) > attack.epsilon
    ]
    notes += [
        f"{target.name} has no class {label!r}, so its predictions are compared only with its clean"
        " predictions, not with the ground truth."
        for target in run.manifest.targets
        if target.classes and (label := find_unknown_label(run, target.classes)) is not None
    ]
    drift_rates = {
        (row.target, row.against): row.clean_changed for row in baseline_changes if row.paired
    }
    return notes + [
        f"The predictions of {target_name} for {rate.count} of {rate.total} clean images differ"
        f" from those in {baseline_name}: its model may have changed."
        for (target_name, baseline_name), rate in drift_rates.items()
        if rate and rate.count
    ]
