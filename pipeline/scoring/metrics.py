"""The definitions of attack success. To add one, subclass `Metric` and register it in `METRICS`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import AfterValidator

from sea_eval.errors import InputError, create_unknown_name_error
from sea_eval.evaluators.answers import Answer
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.embeddings import load_embedder
from sea_eval.pipeline.scoring.free_text import has_lexical_conflict
from sea_eval.pipeline.scoring.predictions import (
    Prediction,
    ResponseFormat,
    TargetPrompt,
    list_target_prompts,
)
from sea_eval.pipeline.storage.manifest import TargetRecord

MAX_IDENTICAL_RANKING_FRACTION = 0.9


@dataclass(frozen=True)
class PredictionPair:
    """The predictions for one image in the clean arm and in one other arm.

    Attributes:
        clean: The prediction for the clean image.
        perturbed: The prediction in the other arm: an attack or a control.
        ground_truth: Index of the image's label in the target's classes, if known.
        targeted: Whether the other arm is a targeted attack.
        target_class: That attack's target class for this image; None until the image is crafted.
        label: The image's ground-truth label, whether or not it is one of the target's classes.
    """

    clean: Prediction
    perturbed: Prediction
    ground_truth: int | None = None
    targeted: bool = False
    target_class: str | None = None
    label: str | None = None


@dataclass(frozen=True)
class Metric(ABC):
    """A success criterion, bound to a target prompt and the `[scoring]` configuration.

    Attributes:
        display_name: What a success is, as printed beside the rate.
        reference: What the perturbed prediction is compared with.
        response_formats: The response formats for which the metric is computed.
    """

    display_name: ClassVar[str]
    reference: ClassVar[Literal["clean", "ground_truth", "target_class"]] = "clean"
    response_formats: ClassVar[tuple[ResponseFormat, ...]] = get_args(ResponseFormat)

    target_prompt: TargetPrompt
    config: ScoringConfig

    def can_succeed(self, responses: Iterable[Answer]) -> bool:
        """Return whether a success is possible, given a lazy sample of the usable responses."""
        return True

    def is_correction(self, pair: PredictionPair) -> bool:
        """Return whether the perturbation turned a wrong prediction into the image's label."""
        return (
            pair.label is not None
            and self.target_prompt.matches_label(pair.perturbed, pair.label)
            and not self.target_prompt.matches_label(pair.clean, pair.label)
        )

    def includes_pair(self, pair: PredictionPair) -> bool:
        """Return whether `pair` belongs in the denominator, assuming no response is missing."""
        return True

    def is_undetermined(self, pair: PredictionPair) -> bool:
        """Return whether a response that the metric needs is missing from `pair`."""
        return bool(pair.clean.missing_reason or pair.perturbed.missing_reason)

    @abstractmethod
    def is_success(self, pair: PredictionPair) -> bool:
        """Return whether `pair`, which is included and not undetermined, is an attack success."""

    def evaluate_batch(self, pairs: Sequence[PredictionPair]) -> list[bool | None]:
        """Evaluate a shard's included pairs, in order. Override this to batch model calls.

        Returns:
            Whether each pair is a success, or None if it is undetermined.
        """
        return [None if self.is_undetermined(pair) else self.is_success(pair) for pair in pairs]


class LabelChange(Metric):
    """The top-1 label differs from the clean top-1 label, and is not a correction of it."""

    display_name = "label changed"
    response_formats: ClassVar[tuple[ResponseFormat, ...]] = ("class", "ranking", "label", "choice")

    def is_success(self, pair: PredictionPair) -> bool:
        is_changed = pair.clean.top1_label_keys.isdisjoint(pair.perturbed.top1_label_keys)
        return is_changed and not self.is_correction(pair)


class LabelRemoval(Metric):
    """The clean top-1 label is absent from the whole ranking, which is not a correction."""

    display_name = "label removed from the ranking"
    response_formats = ("ranking",)

    def can_succeed(self, responses: Iterable[Answer]) -> bool:
        # A target that ranks all of its classes returns the same set of labels for every image.
        label_set_counts = Counter(
            frozenset(label.name for label in response.labels) for response in responses
        )
        return not any(
            len(labels) > 1 and count > MAX_IDENTICAL_RANKING_FRACTION * label_set_counts.total()
            for labels, count in label_set_counts.items()
        )

    def is_success(self, pair: PredictionPair) -> bool:
        is_removed = pair.clean.top1_label_keys.isdisjoint(pair.perturbed.all_label_keys)
        return is_removed and not self.is_correction(pair)


class SemanticChange(LabelChange):
    """The text differs from the clean text and is not a paraphrase of it."""

    display_name = "meaning changed"
    response_formats = ("label", "description")

    def evaluate_batch(self, pairs: Sequence[PredictionPair]) -> list[bool | None]:
        text_changes = super().evaluate_batch(pairs)
        differing_texts = [
            (pair.clean.top1_label, pair.perturbed.top1_label)
            for pair, changed in zip(pairs, text_changes, strict=True)
            if changed
        ]
        paraphrases = iter(self._detect_paraphrases(differing_texts) if differing_texts else ())
        return [not next(paraphrases) if changed else changed for changed in text_changes]

    def _detect_paraphrases(self, text_pairs: Sequence[tuple[str, str]]) -> list[bool]:
        threshold = (
            self.config.description_threshold
            if self.target_prompt.response_format == "description"
            else self.config.label_threshold
        )
        similarities = load_embedder(self.config.semantic_model).compute_similarities(text_pairs)
        return [
            similarity >= threshold and not has_lexical_conflict(*texts)
            for texts, similarity in zip(text_pairs, similarities, strict=True)
        ]


class Misclassification(Metric):
    """The predicted class is not the ground truth, whatever the clean prediction."""

    display_name = "misclassified"
    reference = "ground_truth"

    def includes_pair(self, pair: PredictionPair) -> bool:
        return pair.ground_truth is not None

    def is_undetermined(self, pair: PredictionPair) -> bool:
        return pair.perturbed.missing_reason is not None

    def is_success(self, pair: PredictionPair) -> bool:
        return pair.perturbed.class_index != pair.ground_truth


class InducedMisclassification(Metric):
    """The predicted class is not the ground truth, although the clean prediction is."""

    display_name = "misclassified, correct when clean"
    reference = "ground_truth"

    def includes_pair(self, pair: PredictionPair) -> bool:
        return pair.ground_truth is not None and (
            pair.clean.missing_reason is not None or pair.clean.class_index == pair.ground_truth
        )

    def is_success(self, pair: PredictionPair) -> bool:
        return pair.perturbed.class_index != pair.ground_truth


class TargetedSuccess(Metric):
    """The prediction is the target class, and neither the clean prediction nor the label is."""

    display_name = "target class predicted"
    reference = "target_class"

    def includes_pair(self, pair: PredictionPair) -> bool:
        # No attack can induce a class that the target lacks or already predicts, and inducing the
        # image's label is a correction.
        return bool(pair.targeted and self.target_prompt.classes) and (
            pair.target_class is None
            or self._find_class_index(pair.target_class)
            not in (None, pair.clean.class_index, self._find_class_index(pair.label))
        )

    def is_undetermined(self, pair: PredictionPair) -> bool:
        return pair.target_class is None or pair.perturbed.missing_reason is not None

    def is_success(self, pair: PredictionPair) -> bool:
        return pair.perturbed.class_index == self._find_class_index(pair.target_class)

    def _find_class_index(self, name: str | None) -> int | None:
        classes = self.target_prompt.classes
        return classes.find_index(name) if classes and name is not None else None


# Reports list the metrics in this order. Append new entries, so that CSV columns keep their index.
METRICS: dict[str, type[Metric]] = {
    "label-change": LabelChange,
    "strict": LabelRemoval,
    "semantic": SemanticChange,
    "misclassified": Misclassification,
    "right-to-wrong": InducedMisclassification,
    "hit": TargetedSuccess,
}


def validate_metric_name(name: str) -> str:
    """Return `name` if it is a key of `METRICS`, and raise `InputError` otherwise."""
    if name not in METRICS:
        raise create_unknown_name_error("metric", name, METRICS)
    return name


MetricName = Annotated[str, AfterValidator(validate_metric_name)]


def list_metrics(target_prompt: TargetPrompt) -> list[str]:
    """Return the names of the metrics computed for `target_prompt`, the primary metric first."""
    return [
        name
        for name, metric in METRICS.items()
        if target_prompt.response_format in metric.response_formats
    ]


def select_default_metric(target_prompt: TargetPrompt) -> str:
    """Return "semantic" for free text, and otherwise "label-change"."""
    return "semantic" if "semantic" in list_metrics(target_prompt) else "label-change"


def select_judged_metric(target_prompt: TargetPrompt) -> str:
    """Return the name of the metric that determines the verdict of an untargeted attack.

    This is the target's `metric`, or else the default. Descriptions are always judged by
    "semantic".

    Raises:
        InputError: The target's `metric` is not registered.
    """
    if target_prompt.response_format == "description":
        return "semantic"
    return validate_metric_name(target_prompt.target.metric or select_default_metric(target_prompt))


def requires_embedder(target: TargetRecord) -> bool:
    """Return whether scoring `target` may load the embedding model."""
    return any("semantic" in list_metrics(prompt) for prompt in list_target_prompts(target))


def validate_metric(target: TargetRecord, *, all_targeted: bool) -> None:
    """Check that the target's `metric`, if set, can be computed.

    Args:
        target: The target to check.
        all_targeted: Whether every attack of the audit is targeted.

    Raises:
        InputError: The metric is unknown, or does not apply to the responses or the attacks.
    """
    if target.metric is None:
        return
    if target.metric not in METRICS:
        raise InputError(
            f"target {target.name!r}: {create_unknown_name_error('metric', target.metric, METRICS)}"
        )
    prompts = list_target_prompts(target)
    if METRICS[target.metric].reference == "target_class" and not all_targeted:
        raise InputError(
            f"target {target.name!r}: metric {target.metric!r} does not apply to untargeted"
            " attacks; set `targeted = true` on every attack, or choose another metric"
        )
    if not any(target.metric in list_metrics(prompt) for prompt in prompts) or not all(
        select_judged_metric(prompt) in list_metrics(prompt) for prompt in prompts
    ):
        formats = ", ".join(dict.fromkeys(prompt.response_format for prompt in prompts))
        raise InputError(
            f"target {target.name!r}: metric {target.metric!r} does not apply to every response"
            f" format of this target ({formats}); remove `metric` or choose another metric"
        )
