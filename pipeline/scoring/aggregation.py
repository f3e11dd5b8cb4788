"""Aggregate per-image outcomes into rates, paired comparisons and clean-arm statistics."""

from collections import Counter, defaultdict
from itertools import combinations, groupby
from math import comb

from sea_eval.pipeline.config.arm_names import CLEAN, REPEAT
from sea_eval.pipeline.scoring.metrics import list_metrics, select_default_metric
from sea_eval.pipeline.scoring.outcomes import Outcome
from sea_eval.pipeline.scoring.predictions import MISSING_REASONS, MissingReason, TargetPrompt
from sea_eval.pipeline.scoring.results import ArmComparison, ArmResult, ClassResult, CleanStatistics
from sea_eval.pipeline.scoring.statistics import PairCounts, Rate, compute_paired_difference
from sea_eval.pipeline.storage.manifest import Manifest

MAX_LABEL_CHARACTERS = 80
MAX_DETAIL_CHARACTERS = 200
STREAK_SIGNIFICANCE_LEVEL = 1e-4
MIN_SINGLE_LABEL_FRACTION = 0.9


class MetricAccumulator:
    """Accumulates the outcomes of one target prompt.

    Attributes:
        missing_details: The number of unusable responses for each reason and error detail.
    """

    def __init__(
        self, manifest: Manifest, target_prompt: TargetPrompt, arm_metrics: dict[str, str]
    ) -> None:
        """`arm_metrics` is the result of `select_arm_metrics`."""
        self._target_prompt = target_prompt
        self._arm_metrics = arm_metrics
        self._arms = {arm.name: arm for arm in manifest.arms}
        self._success_counts: dict[str, dict[str, Counter[bool | None]]] = {
            arm: defaultdict(Counter) for arm in arm_metrics
        }
        self._class_success_counts: dict[str, dict[str, Counter[bool | None]]] = {
            arm: defaultdict(Counter) for arm in arm_metrics
        }
        self._source_classes: set[str | None] = set()
        self._labelled_classes: set[str | None] = set()
        self._label_match_count = 0
        self._missing_counts: dict[str, Counter[MissingReason | None]] = defaultdict(Counter)
        arm_pairs = [
            *((arm.name, arm.control) for arm in manifest.attacks if arm.control),
            *combinations((arm.name for arm in manifest.attacks), 2),
            *((arm.name, REPEAT) for arm in manifest.attacks if target_prompt.target.repeat),
        ]
        self._pair_counts: dict[tuple[str, str], PairCounts] = {
            arm_pair: Counter() for arm_pair in arm_pairs
        }
        self._clean_label_counts: Counter[str] = Counter()
        self._ground_truth_counts: Counter[int] = Counter()
        self._correct_count = self._unknown_class_count = 0
        self._unanimous_labels: list[str | None] = []  # per image; None if its arms disagree
        self._distinct_labels: set[str] = set()  # at most two: enough to detect a constant target
        self.missing_details: Counter[str] = Counter()

    def add_outcome(self, outcome: Outcome) -> None:
        """Count one image. Streak detection requires the images in query order."""
        self._source_classes.add(source_class := outcome.source_class)
        for arm, successes in outcome.successes.items() if outcome.is_judged else ():
            if source_class is not None and (judged_metric := self._arm_metrics[arm]) in successes:
                self._class_success_counts[arm][source_class][successes[judged_metric]] += 1
            self._missing_counts[arm][outcome.get_missing_reason(arm)] += 1
            for metric, success in successes.items():
                self._success_counts[arm][metric][success] += 1
        for arm_pair, pair_counts in self._pair_counts.items():
            metric = self._select_shared_metric(*arm_pair)
            first, second = (outcome.successes[arm].get(metric) for arm in arm_pair)
            if first is not None and second is not None:
                pair_counts[first, second] += 1
        for prediction in outcome.predictions.values():
            if prediction.missing_reason is None and len(self._distinct_labels) < 2:
                self._distinct_labels.add(prediction.top1_label)
            elif prediction.missing_reason not in (None, "unreadable"):
                excerpt = prediction.display_text[:MAX_DETAIL_CHARACTERS]
                detail = f"{prediction.missing_reason}: {excerpt}"
                self.missing_details[detail.removesuffix(": ")] += 1
        if (clean := outcome.predictions[CLEAN]).missing_reason is None:
            labels = {
                prediction.top1_label[:MAX_LABEL_CHARACTERS]
                for prediction in outcome.predictions.values()
                if prediction.missing_reason is None
            }
            self._unanimous_labels.append(labels.pop() if len(labels) == 1 else None)
            self._clean_label_counts[clean.top1_label[:MAX_LABEL_CHARACTERS]] += 1
            self._unknown_class_count += clean.class_index is None
            if label := outcome.image.label:
                self._labelled_classes.add(source_class)
                self._label_match_count += self._target_prompt.matches_label(clean, label)
            if outcome.ground_truth is not None:
                self._ground_truth_counts[outcome.ground_truth] += 1
                self._correct_count += clean.class_index == outcome.ground_truth

    def build_results(self) -> list[ArmResult]:
        """Return the rates of each arm except the clean arm."""
        return [self._build_result(arm_name) for arm_name in self._success_counts]

    def _build_result(self, arm_name: str) -> ArmResult:
        target, arm = self._target_prompt.target, self._arms.get(arm_name)
        success_counts = self._success_counts[arm_name]
        rates = {metric: _build_rate(counts) for metric, counts in success_counts.items()}
        primary_rate = rates.get(list_metrics(self._target_prompt)[0], Rate.from_counts(0, 0))
        classes = [
            ClassResult(name, _build_rate(counts), counts[None])
            for name, counts in self._class_success_counts[arm_name].items()
        ]
        classes.sort(key=lambda row: (-(row.rate.rate or 0), -row.image_count, row.name))
        return ArmResult(
            target=target.name,
            prompt=self._target_prompt.prompt_name,
            arm=arm_name,
            role=arm.role if arm else REPEAT,
            white_box=arm is not None
            and any(fingerprint == target.fingerprint for _, fingerprint in arm.surrogates),
            images=self._missing_counts[arm_name].total(),
            scored=primary_rate.total,
            changed=primary_rate.count,
            rate=primary_rate.rate,
            interval=primary_rate.interval,
            metric=self._arm_metrics[arm_name],
            open=success_counts.get(self._arm_metrics[arm_name], Counter())[None],
            rates=rates,
            classes=classes,
            **{str(reason): self._missing_counts[arm_name][reason] for reason in MISSING_REASONS},
        )

    def _select_shared_metric(self, first_arm: str, second_arm: str) -> str:
        """Return the metric for comparing two arms. Their own differ only if one is "hit"."""
        metric = self._arm_metrics[first_arm]
        is_shared = metric == self._arm_metrics[second_arm]
        return metric if is_shared else select_default_metric(self._target_prompt)

    def build_comparisons(self) -> list[ArmComparison]:
        """Compare each attack with its controls and with the other attacks."""
        return [
            ArmComparison(
                self._target_prompt.target.name,
                self._target_prompt.prompt_name,
                *arm_pair,
                self._select_shared_metric(*arm_pair),
                compute_paired_difference(pair_counts),
            )
            for arm_pair, pair_counts in self._pair_counts.items()
            if pair_counts
        ]

    def build_clean_statistics(self) -> CleanStatistics:
        """Summarize the predictions for the clean images."""
        classes, labelled_count = self._target_prompt.classes, self._ground_truth_counts.total()
        [(modal_label, modal_count)] = self._clean_label_counts.most_common(1) or [("", 0)]
        return CleanStatistics(
            prompt=self._target_prompt.prompt_name,
            answered=self._clean_label_counts.total(),
            commonest=modal_label,
            commonest_count=modal_count,
            commonest_truth_count=max(self._ground_truth_counts.values(), default=0),
            constant=len(self._distinct_labels) == 1,
            stuck=_find_significant_streak(self._unanimous_labels),
            classes=len(classes) if classes else None,
            outside=self._unknown_class_count if classes else 0,
            accuracy=Rate.from_counts(self._correct_count, labelled_count)
            if labelled_count
            else None,
            matches_single_label=len(self._labelled_classes) == 1
            and self._label_match_count
            >= MIN_SINGLE_LABEL_FRACTION * self._clean_label_counts.total(),
            absent_source_classes=[
                name
                for name in self._target_prompt.source_classes
                if name not in self._source_classes
            ],
        )


def _build_rate(success_counts: Counter[bool | None]) -> Rate:
    return Rate.from_counts(success_counts[True], success_counts[True] + success_counts[False])


def _find_significant_streak(labels: list[str | None]) -> int:
    """Return the length of a streak of one label that is too long for a random order, or 0.

    Images are queried in shuffled order, so such a streak indicates a stuck target.
    """
    longest_streaks: Counter[str] = Counter()
    for label, streak in groupby(labels):
        if label is not None and (length := len(list(streak))) > 1:
            longest_streaks[label] = max(longest_streaks[label], length)
    for label, length in longest_streaks.most_common(3):
        probability_per_offset = comb(labels.count(label), length) / comb(len(labels), length)
        if (len(labels) - length + 1) * probability_per_offset < STREAK_SIGNIFICANCE_LEVEL:
            return length
    return 0
