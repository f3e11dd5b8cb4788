"""Evaluate every metric on the stored responses, image by image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sea_eval.evaluators.answers import Answer
from sea_eval.pipeline.config.arm_names import CLEAN
from sea_eval.pipeline.config.scoring import ScoringConfig
from sea_eval.pipeline.scoring.metric_selection import create_metrics
from sea_eval.pipeline.scoring.metrics import Metric, PredictionPair
from sea_eval.pipeline.scoring.predictions import (
    MissingReason,
    Prediction,
    TargetPrompt,
    parse_prediction,
)
from sea_eval.pipeline.storage.database import ImageRow, ImageVariantRow
from sea_eval.pipeline.storage.run_directory import StoredRun
from sea_eval.zoo.classes import ClassList

_EMPTIED_LIST = Prediction(display_text="(empty list)")  # shares no label with any prediction


@dataclass(frozen=True)
class Outcome:
    """The predictions and metric values of one image for one target prompt.

    Attributes:
        image: The image's database row.
        ground_truth: Index of the image's label in the target's classes, if known.
        variants: The image variants generated so far, by arm.
        predictions: The prediction in each arm.
        successes: Whether the image counts as a success, by arm (except the clean arm) and metric
            name. None means that a response is missing. A metric that excludes the image has no
            entry.
        source_class: The image's label, else its clean prediction; None if it has neither.
        is_judged: False if the target's `source_classes` exclude the image from every metric.
    """

    image: ImageRow
    ground_truth: int | None
    variants: dict[str, ImageVariantRow]
    predictions: dict[str, Prediction]
    successes: dict[str, dict[str, bool | None]]
    source_class: str | None
    is_judged: bool

    def get_missing_reason(self, arm: str) -> MissingReason | None:
        """Return why `arm` has no usable prediction pair, or None if it has one."""
        return self.predictions[arm].missing_reason or self.predictions[CLEAN].missing_reason


def find_unknown_label(run: StoredRun, classes: ClassList) -> str | None:
    """Return a ground-truth label of `run` that is not in `classes`, or None."""
    return next(
        (label for label in run.database.get_labels() if classes.find_index(label) is None), None
    )


def iter_outcomes(
    run: StoredRun,
    target_prompt: TargetPrompt,
    config: ScoringConfig,
    only_arm: str | None = None,
    shards: Iterable[range] | None = None,
) -> Iterator[Outcome]:
    """Yield each image's outcome in ID order, with one shard in memory at a time.

    Args:
        run: The run to read.
        target_prompt: The target and prompt whose responses are evaluated.
        config: The `[scoring]` configuration.
        only_arm: The only arm to compare with the clean arm. Defaults to all queried arms.
        shards: Ranges of image IDs. Defaults to all images.

    Raises:
        InputError: The embedding model is required and cannot be loaded.
    """
    target, classes = target_prompt.target, target_prompt.classes
    label_classes = classes if classes and find_unknown_label(run, classes) is None else None
    arms = [CLEAN, only_arm] if only_arm else run.manifest.get_queried_arms(target)
    targeted_arms = {arm.name for arm in run.manifest.arms if arm.targeted}
    metrics = create_metrics(run, target_prompt, config)
    for shard in run.database.iter_shards() if shards is None else shards:
        responses = run.database.get_responses(target.name, shard)
        variants = run.database.get_variants(shard)
        batch = []
        for image in run.database.get_images(shard):
            predictions = _parse_predictions(
                image,
                {arm: responses.get((image.id, target_prompt.prompt_name, arm)) for arm in arms},
                target_prompt,
            )
            source_class = target_prompt.find_source_class(image.label, predictions[CLEAN])
            outcome = Outcome(
                image,
                label_classes.find_index(image.label) if label_classes and image.label else None,
                {arm: variants[image.id, arm] for arm in arms if (image.id, arm) in variants},
                predictions,
                {arm: {} for arm in arms[1:]},
                source_class,
                target_prompt.includes_image(source_class, predictions[CLEAN]),
            )
            batch.append(outcome)
        _evaluate_metrics(batch, metrics, targeted_arms)
        yield from batch


def _parse_predictions(
    image: ImageRow, responses: dict[str, Answer | None], target_prompt: TargetPrompt
) -> dict[str, Prediction]:
    """Parse one image's responses, by arm.

    An empty list of labels is a prediction if the clean image has labels: the perturbation removed
    them. Otherwise it is a missing response.
    """
    if image.problem:
        return dict.fromkeys(responses, Prediction("unreadable", image.problem))
    form = target_prompt.target.form
    predictions = {
        arm: parse_prediction(response, form, target_prompt.classes)
        for arm, response in responses.items()
    }
    return {
        arm: _EMPTIED_LIST
        if prediction.missing_reason == "empty" and predictions[CLEAN].labels
        else prediction
        for arm, prediction in predictions.items()
    }


def _evaluate_metrics(
    batch: Sequence[Outcome], metrics: dict[str, Metric], targeted_arms: set[str]
) -> None:
    """Fill in `successes` of each outcome, with one call per metric."""
    entries = [
        (
            successes,
            PredictionPair(
                clean=outcome.predictions[CLEAN],
                perturbed=outcome.predictions[arm],
                ground_truth=outcome.ground_truth,
                targeted=arm in targeted_arms,
                target_class=outcome.variants[arm].target_class
                if arm in outcome.variants
                else None,
                label=outcome.image.label,
            ),
        )
        for outcome in batch
        if outcome.is_judged
        for arm, successes in outcome.successes.items()
    ]
    for name, metric in metrics.items():
        included = [(successes, pair) for successes, pair in entries if metric.includes_pair(pair)]
        values = metric.evaluate_batch([pair for _, pair in included])
        for (successes, _), value in zip(included, values, strict=True):
            successes[name] = value
