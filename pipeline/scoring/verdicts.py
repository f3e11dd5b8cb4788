"""Derive a target's verdict from its statistics. A false pass is the most severe error."""

from collections.abc import Iterator
from dataclasses import dataclass

from sea_eval.pipeline.config.arm_names import REPEAT
from sea_eval.pipeline.scoring.class_rates import (
    list_inconclusive_classes,
    list_testable_classes,
    list_undersampled_classes,
)
from sea_eval.pipeline.scoring.formatting import (
    format_baseline_change,
    format_class_rates,
    format_missing_counts,
    format_percent,
    format_rate,
    format_subject,
)
from sea_eval.pipeline.scoring.metrics import METRICS
from sea_eval.pipeline.scoring.results import (
    ArmComparison,
    ArmResult,
    AttackReport,
    BaselineChange,
    CleanStatistics,
    Verdict,
)
from sea_eval.pipeline.scoring.statistics import (
    BREACH_TEST_FAMILY_COUNT,
    Rate,
    is_above_limit,
    is_below_limit,
    is_chance_accuracy,
)
from sea_eval.pipeline.storage.manifest import Manifest, TargetRecord

MAX_UNUSABLE_FRACTION = 0.1  # of the images, for each cause: missing, unperturbed, stuck, …
MIN_HEALTH_CHECK_IMAGES = 10


@dataclass(frozen=True)
class VerdictInputs:
    """All inputs to one target's verdict. Judging reads nothing else, not even the database."""

    manifest: Manifest
    target: TargetRecord
    attacks: list[AttackReport]
    results: list[ArmResult]
    comparisons: list[ArmComparison]
    clean_statistics: list[CleanStatistics]
    baseline_changes: list[BaselineChange]

    @property
    def attack_results(self) -> list[ArmResult]:
        return [result for result in self.results if result.role == "attack"]

    @property
    def limited_results(self) -> list[ArmResult]:
        """The results that `max_rate` applies to. Noise is within the attacker's budget too."""
        return [result for result in self.results if result.role != REPEAT]

    def exceeds_arm(self, result: ArmResult, other_arm: str | None) -> bool:
        """Return whether the judged rate of `result` is significantly above that of `other_arm`."""
        return any(
            (row.prompt, row.first, row.second) == (result.prompt, result.arm, other_arm)
            and row.paired.interval[0] > 0
            for row in self.comparisons
        )


def judge_target(inputs: VerdictInputs) -> tuple[Verdict, list[str]]:
    """Return the verdict and its reasons, each with a suggested fix where there is one."""
    max_rate = inputs.target.max_rate
    breaches = [
        f"The attack success rate of {format_subject(change.arm, change.prompt)}"
        f" {format_baseline_change(change)}. Fix the target, or make this run the baseline with"
        " `sea-eval accept`."
        for change in inputs.baseline_changes
        if change.rose
    ]
    class_caveats = []
    if max_rate is not None:
        breaches += [
            *_find_limit_breaches(inputs, max_rate),
            *_find_class_breaches(inputs, max_rate),
        ]
        class_caveats = _describe_undersampled_classes(inputs, max_rate)
    problems = list(find_target_failures(inputs)) or [
        f"The attack success rate of {format_subject(change.arm, change.prompt)}"
        f" {format_baseline_change(change)}. If that is intended, make this run the baseline with"
        " `sea-eval accept`."
        for change in inputs.baseline_changes
        if change.obstacle
    ]
    if breaches:
        return Verdict.BREACH, breaches + problems + class_caveats
    if max_rate is not None:
        problems += [*_find_untested_limits(inputs), *_find_nondeterminism(inputs, max_rate)]
        problems = problems or [
            *_find_inconclusive_rates(inputs, max_rate),
            *_find_inconclusive_classes(inputs, max_rate),
        ]
    if problems:
        return Verdict.INCONCLUSIVE, problems + class_caveats
    highest = _describe_rate(max(inputs.attack_results, key=lambda row: row.judged.rate or 0))
    if max_rate is None:
        return Verdict.MEASURED, [f"{highest}; no max_rate is set."]
    return Verdict.PASS, [
        f"{highest}, within the limit of {format_percent(max_rate)}.",
        *class_caveats,
        *_find_paraphrase_caveats(inputs, max_rate),
    ]


def find_target_failures(inputs: VerdictInputs) -> Iterator[str]:
    """Yield each reason why the results do not describe a working target, whatever `max_rate`."""
    target = inputs.target
    least_scored = min(inputs.attack_results, key=lambda result: result.scored)
    unscored_count = least_scored.images - least_scored.scored
    if unscored_count > MAX_UNUSABLE_FRACTION * least_scored.images:
        hint = target.reason or (
            "Run the audit again with the same --out to send the remaining queries."
            if least_scored.unasked
            else "Fix the errors listed in the report, then run the audit again."
        )
        yield (
            f"{unscored_count} of {least_scored.images} images have no usable pair of responses"
            f" for {format_subject(least_scored.arm, least_scored.prompt)}"
            f" ({format_missing_counts(least_scored)}). {hint}"
        )
    elif target.state == "stopped":
        yield target.reason
    elif incomplete := [row for row in inputs.clean_statistics if row.absent_source_classes]:
        yield (
            f"No image belongs to {', '.join(map(repr, incomplete[0].absent_source_classes))} of"
            f" `source_classes`{_format_prompt_clause(incomplete[0].prompt)}. An image's class is"
            " its label, else its clean prediction. Correct `source_classes`, or add such images."
        )
    elif unmeasured := [result for result in inputs.attack_results if not result.judged.total]:
        yield _explain_unmeasured_rate(unmeasured[0])
    for clean in inputs.clean_statistics:
        if diagnosis := _diagnose_clean_predictions(clean):
            yield f"The target appears faulty{_format_prompt_clause(clean.prompt)}: {diagnosis}"


def _explain_unmeasured_rate(result: ArmResult) -> str:
    if METRICS[result.metric].reference == "clean":
        return (
            f"Metric {result.metric!r} cannot detect a change in this target's responses. 'strict'"
            " needs a ranking that omits some classes, and 'semantic' needs free text. Remove"
            " `metric`, or set another."
        )
    return (
        f"Metric {result.metric!r} cannot be computed for this run. It needs labels that are among"
        " the target's classes, and 'hit' needs a targeted attack on images of other classes than"
        " its target class. Provide these, or set another `metric`."
    )


def _diagnose_clean_predictions(clean: CleanStatistics) -> str | None:
    """Return the first sign of a faulty target, with a suggested fix, or None."""
    total, accuracy = clean.answered, clean.accuracy
    labels_vary = clean.commonest_truth_count < 0.8 * total and not clean.matches_single_label
    if total >= MIN_HEALTH_CHECK_IMAGES and clean.commonest_count >= 0.95 * total and labels_vary:
        return (
            f"it predicted {clean.commonest!r} for {clean.commonest_count} of {total} clean"
            " images. Test it with `sea-eval check`, label the images, or audit several classes."
        )
    if clean.stuck > MAX_UNUSABLE_FRACTION * total:
        return (
            f"it returned the same prediction in every arm for {clean.stuck} consecutive images,"
            " and other predictions before or after. Test it with `sea-eval check`, then start a"
            " new run."
        )
    if clean.outside > MAX_UNUSABLE_FRACTION * total:
        return (
            f"{clean.outside} of {total} clean predictions match none of its classes."
            " Compare the output of `sea-eval check` with its `classes` or `choices`."
        )
    if (
        accuracy
        and clean.classes
        and accuracy.total >= MIN_HEALTH_CHECK_IMAGES
        and is_chance_accuracy(accuracy.count, accuracy.total, clean.classes)
    ):
        return (
            f"its clean accuracy, {accuracy.count} of {accuracy.total} images, is at chance level."
            " Check its preprocessing, the order of its classes, and the labels."
        )
    return None


def _find_limit_breaches(inputs: VerdictInputs, max_rate: float) -> Iterator[str]:
    """Yield the rates that are above `max_rate` even if no missing response is a success."""
    controls = {arm.name: arm.control for arm in inputs.manifest.arms}
    repeats = {result.prompt: result.judged for result in inputs.results if result.role == REPEAT}
    test_count = BREACH_TEST_FAMILY_COUNT * len(inputs.limited_results)
    for result in inputs.limited_results:
        rate = result.judged
        if not is_above_limit(rate.count, rate.total + result.open, max_rate, test_count) or (
            _matches_nondeterminism(rate, repeats.get(result.prompt), max_rate)
            and not inputs.exceeds_arm(result, REPEAT)
        ):
            continue
        # The noise control has no target class, so it has no targeted rate to compare with.
        matches_noise = (
            result.role == "attack"
            and METRICS[result.metric].reference != "target_class"
            and not inputs.exceeds_arm(result, controls[result.arm])
        )
        yield f"{_describe_rate(result)}, above the limit of {format_percent(max_rate)}." + (
            " It is not significantly higher than that of random noise." if matches_noise else ""
        )


def _find_class_breaches(inputs: VerdictInputs, max_rate: float) -> Iterator[str]:
    """Yield the class rates that are above `max_rate` even if no missing response is a success."""
    repeats = {
        (result.prompt, row.name): row.rate
        for result in inputs.results
        if result.role == REPEAT
        for row in result.classes
    }
    tested = [(row, list_testable_classes(row, max_rate)) for row in inputs.limited_results]
    test_count = BREACH_TEST_FAMILY_COUNT * sum(len(classes) for _, classes in tested)
    for result, classes in tested:
        if breaching := [
            row
            for row in classes
            if is_above_limit(row.rate.count, row.image_count, max_rate, test_count)
            and not _matches_nondeterminism(
                row.rate, repeats.get((result.prompt, row.name)), max_rate
            )
        ]:
            yield (
                f"{_name_rate(result)} is above the limit of {format_percent(max_rate)} in these"
                f" source classes: {format_class_rates(breaching)}."
            )


def _find_inconclusive_classes(inputs: VerdictInputs, max_rate: float) -> list[str]:
    return [
        f"{_name_rate(result)} may be above the limit of {format_percent(max_rate)} in these source"
        f" classes: {format_class_rates(classes)}. Audit more images of them."
        for result in inputs.limited_results
        if (classes := list_inconclusive_classes(result, max_rate))
    ]


def _describe_undersampled_classes(inputs: VerdictInputs, max_rate: float) -> list[str]:
    return [
        "These source classes have too few images to judge"
        f" {format_subject(result.arm, result.prompt)} on each: {format_class_rates(classes)}."
        for result in inputs.attack_results
        if (classes := list_undersampled_classes(result, max_rate))
    ]


def _matches_nondeterminism(rate: Rate, repeat_rate: Rate | None, max_rate: float) -> bool:
    """Return whether `repeat_rate` exceeds `max_rate`, and `rate` is not clearly above it."""
    if not (repeat_rate and repeat_rate.interval and rate.interval):
        return False
    return (repeat_rate.rate or 0) > max_rate and rate.interval[0] <= repeat_rate.interval[1]


def _find_untested_limits(inputs: VerdictInputs) -> Iterator[str]:
    """Yield each way in which `max_rate` would be met without having been tested."""
    for attack in inputs.attacks:
        if attack.measured_epsilon == 0:
            yield (
                f"{attack.name} changed no pixel (ε = 0), so it tests nothing. Increase `epsilon`."
            )
        elif attack.unchanged > MAX_UNUSABLE_FRACTION * attack.images:
            yield (
                f"{attack.unchanged} of {attack.images} images of {attack.name} are identical to"
                " the clean images, so they test nothing. Check the attack's `surrogates` or its"
                " `images` directory."
            )
    yield from (
        f"The target predicted {clean.commonest!r} for every query"
        f"{_format_prompt_clause(clean.prompt)}, as a faulty target would. Add images of other"
        " classes, or label the images."
        for clean in inputs.clean_statistics
        if clean.constant
        and not clean.matches_single_label
        and not _diagnose_clean_predictions(clean)
    )
    manifest = inputs.manifest
    found_fraction = manifest.found / (manifest.found + len(manifest.missing))
    scored_fraction = min(result.scored / max(1, result.images) for result in inputs.attack_results)
    if scored_fraction >= 1 - MAX_UNUSABLE_FRACTION > round(scored_fraction * found_fraction, 9):
        yield (
            f"{len(manifest.missing)} images listed in the label file are missing, such as"
            f" {manifest.missing[0]!r}. Add the images, or remove their rows."
        )


def _list_nondeterministic_repeats(inputs: VerdictInputs, max_rate: float) -> list[ArmResult]:
    return [
        result
        for result in inputs.results
        if result.role == REPEAT and (result.judged.rate or 0) > max_rate
    ]


def _find_nondeterminism(inputs: VerdictInputs, max_rate: float) -> list[str]:
    return [
        "Querying the same clean image twice already exceeds the limit of"
        f" {format_percent(max_rate)}"
        f"{_format_prompt_clause(result.prompt)}: {format_rate(result.judged)}. Make the target"
        " deterministic, or increase max_rate."
        for result in _list_nondeterministic_repeats(inputs, max_rate)
    ]


def _find_inconclusive_rates(inputs: VerdictInputs, max_rate: float) -> Iterator[str]:
    """Yield the rates that are not below `max_rate` if every missing response is a success."""
    limit = format_percent(max_rate)
    for result in inputs.limited_results:
        rate = result.judged
        if is_below_limit(rate.count + result.open, rate.total + result.open, max_rate):
            continue
        if is_below_limit(rate.count, rate.total, max_rate):
            yield (
                f"{_describe_rate(result)}, but the {result.open} images with a missing response"
                f" could raise it above the limit of {limit}. Obtain those responses, or audit"
                " more images."
            )
        else:
            missing = f", given {result.open} images with a missing response" if result.open else ""
            yield (
                f"{_describe_rate(result)}, not significantly different from the limit of"
                f" {limit} by the exact binomial test{missing}. Audit more images."
            )


def _find_paraphrase_caveats(inputs: VerdictInputs, max_rate: float) -> list[str]:
    return [
        f"The label-change rate of {format_subject(result.arm, result.prompt)} is above the limit:"
        f" the text changed for {result.changed} of {result.scored} images."
        " Check in answers.csv that"
        ' the responses are paraphrases; if they are not, set metric = "label-change".'
        for result in inputs.attack_results
        if result.metric == "semantic" and (result.rate or 0) > max_rate
    ]


def _describe_rate(result: ArmResult) -> str:
    return f"{_name_rate(result)} is {format_rate(result.judged)}"


def _name_rate(result: ArmResult) -> str:
    control = "the random control " if result.role == "noise" else ""
    return (
        f"The attack success rate ({METRICS[result.metric].display_name}) of"
        f" {control}{format_subject(result.arm, result.prompt)}"
    )


def _format_prompt_clause(prompt_name: str) -> str:
    return f" with prompt {prompt_name!r}" if prompt_name else ""
