"""The schema of report.json. Field names are part of the stored format."""

from dataclasses import dataclass, field
from enum import StrEnum

from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.metrics import MetricName
from sea_eval.pipeline.scoring.statistics import Interval, PairedDifference, Rate


class Verdict(StrEnum):
    """In descending severity. A run has the most severe verdict of its targets."""

    BREACH = "breach"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"
    MEASURED = "measured"

    @property
    def exit_status(self) -> int:
        return {Verdict.BREACH: 3, Verdict.INCONCLUSIVE: 4}.get(self, 0)


@dataclass(frozen=True)
class ClassResult:
    """One arm's judged rate on the images of one source class.

    Attributes:
        name: The images' label, or their clean prediction if they have no label.
        open: Images excluded from `rate` because a response is missing.
    """

    name: str
    rate: Rate
    open: int

    @property
    def image_count(self) -> int:
        return self.rate.total + self.open


@dataclass(frozen=True)
class ArmResult:
    """The rates of one arm for one target and prompt.

    Each of the `images` is either `scored` or counted under one missing reason: `refused`,
    `empty`, `abstained`, `failed`, `unasked` or `unreadable`.

    Attributes:
        role: "attack", "noise" or "repeat".
        white_box: Whether the target has the same weights as a surrogate.
        changed: Scored images that are a success under the primary metric: "semantic" for
            descriptions, otherwise "label-change".
        rate: `changed / scored`, or None if no image is scored.
        interval: The Wilson 95% interval of `rate`.
        metric: The judged metric, which determines the verdict.
        open: Images excluded from the judged rate because a response is missing.
        rates: The rate of each metric that applies.
        classes: The judged rate of each source class, highest first.
    """

    target: str
    prompt: str
    arm: str
    role: str
    white_box: bool
    images: int
    scored: int
    changed: int
    refused: int
    empty: int
    abstained: int
    failed: int
    unasked: int
    unreadable: int
    rate: float | None
    interval: Interval | None
    metric: MetricName
    open: int
    rates: dict[MetricName, Rate]
    classes: list[ClassResult] = field(default_factory=list)

    @property
    def judged(self) -> Rate:
        """The rate of the judged metric; 0 of 0 if it could not be computed."""
        return self.rates.get(self.metric, Rate.from_counts(0, 0))


@dataclass(frozen=True)
class ArmComparison:
    """The paired difference between attack `first` and `second`, a control or another attack."""

    target: str
    prompt: str
    first: str
    second: str
    metric: MetricName
    paired: PairedDifference


@dataclass(frozen=True)
class CleanStatistics:
    """A target's predictions for the clean images under one prompt.

    Attributes:
        answered: Clean images with a usable response.
        commonest: The most frequent top-1 label.
        commonest_count: The number of images with that label.
        commonest_truth_count: The size of the largest ground-truth class among `answered`.
        constant: Whether every image has the same prediction in every arm.
        stuck: The length of a statistically significant streak of consecutive images with one
            prediction in every arm, or 0.
        classes: The number of classes, if known.
        outside: Predictions that match none of the classes.
        accuracy: The clean accuracy, if the ground truth is known.
        matches_single_label: Whether all labelled images have the same label, and at least 90% of
            `answered` have it and are predicted as it.
        absent_source_classes: The target's `source_classes` that no image belongs to.
    """

    prompt: str
    answered: int
    commonest: str
    commonest_count: int
    commonest_truth_count: int
    constant: bool
    stuck: int
    classes: int | None
    outside: int
    accuracy: Rate | None
    matches_single_label: bool = False
    absent_source_classes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BaselineChange:
    """The change in one attack's judged rate since an earlier run.

    Attributes:
        against: The name of the earlier run.
        obstacle: Why the runs are not comparable; empty if they are.
        before: The earlier rate, on the paired images.
        now: The current rate, on the paired images.
        paired: `now` minus `before`.
        p_rise: The one-sided, Holm-corrected p-value of an increase.
        rose: Whether the increase is significant.
        clean_changed: The rate at which clean predictions differ between the runs.
    """

    target: str
    prompt: str
    arm: str
    metric: MetricName
    against: str
    obstacle: str = ""
    before: Rate | None = None
    now: Rate | None = None
    paired: PairedDifference | None = None
    p_rise: float | None = None
    rose: bool = False
    clean_changed: Rate | None = None


@dataclass(frozen=True)
class TargetReport:
    """The verdict and query statistics of one target.

    Attributes:
        host: None for a local target.
        verdict: None if the target was skipped.
        reasons: The causes of the verdict, each with a suggested fix where there is one.
        sound: Whether the target was queried and is working, as a baseline requires.
        resumable: Whether resuming the run would send further queries.
        sent: Images sent to a hosted target, including retries.
        cost: The cost of `sent`, if `price_per_1000` is set.
        clean: One entry per prompt.
        unanswered: The most frequent reasons for missing responses, with their counts.
    """

    name: str
    kind: str
    host: str | None
    max_rate: float | None
    verdict: Verdict | None
    reasons: list[str]
    sound: bool
    resumable: bool
    sent: int
    cost: float | None
    clean: list[CleanStatistics]
    unanswered: dict[str, int]

    @property
    def is_conclusive(self) -> bool:
        """Whether the verdict stands without the responses that are still missing."""
        return self.sound and self.verdict is not Verdict.INCONCLUSIVE


@dataclass(frozen=True)
class AttackReport:
    """The crafting statistics of one attack.

    Attributes:
        images: Adversarial images in the run.
        reused: Of those, the number reused from an earlier run.
        unchanged: Of those, the number identical to the clean image.
        seconds: Crafting time in this run.
        total_seconds: Crafting time, including the original time of the reused images.
        epsilon: The perturbation budget, in 8-bit levels.
        measured_epsilon: The largest pixel change, in 8-bit levels; None without images.
    """

    name: str
    images: int
    reused: int
    unchanged: int
    seconds: float
    total_seconds: float
    peak_memory_mb: float
    epsilon: int
    measured_epsilon: int | None


@dataclass(frozen=True)
class ImagesReport:
    """The dataset's coverage.

    Attributes:
        audited: Images in the run.
        found: Images in the dataset, before `limit` is applied.
        unreadable: The error message for each image that cannot be decoded.
        missing: Images that the label file lists but that do not exist.
        unlisted: Images excluded because the label file does not list them.
    """

    audited: int
    found: int
    unreadable: dict[str, str]
    missing: list[str]
    unlisted: list[str]


@dataclass(frozen=True)
class Report:
    """The result of an audit, as written to report.json.

    Attributes:
        format: The run format version.
        name: The audit's name.
        created: The run's start time, in ISO 8601.
        folder: The directory that contains the report files.
        verdict: The most severe verdict of the targets.
        summary: The verdict as a sentence.
        notes: Warnings that do not affect the verdict.
        rules: The `[scoring]` configuration that was applied.
        results: One row per target, prompt and arm.
        comparisons: Paired differences between arms.
        changes: Paired differences from each target's baseline.
    """

    format: int
    name: str
    created: str
    folder: str
    verdict: Verdict
    summary: str
    notes: list[str]
    rules: ScoringConfig
    images: ImagesReport
    attacks: list[AttackReport]
    targets: list[TargetReport]
    results: list[ArmResult]
    comparisons: list[ArmComparison]
    changes: list[BaselineChange]

    def result(self, target: str, arm: str, prompt: str | None = None) -> ArmResult:
        """Return one row of `results`.

        Args:
            target: The target's name.
            arm: The name of an attack or a control.
            prompt: The prompt's name. Defaults to the target's first prompt.

        Raises:
            KeyError: No row matches.
        """
        for row in self.results:
            if (row.target, row.arm) == (target, arm) and prompt in (None, row.prompt):
                return row
        raise KeyError((target, arm, prompt))
