"""Mapping the user's labels to the surrogates' classes, and validating them before crafting."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import torch

from sea_eval.attackers.validation import UNKNOWN_CLASS
from sea_eval.errors import InputError
from sea_eval.pipeline.config.data import DataConfig
from sea_eval.pipeline.data.dataset import Sample
from sea_eval.pipeline.data.images import UnreadableImageError, read_image
from sea_eval.pipeline.generation.worker import convert_to_tensor
from sea_eval.zoo.classes import ClassList
from sea_eval.zoo.classifier import Classifier

_MIN_CHECKED_IMAGES, _MAX_CHECKED_IMAGES = 6, 48
_LABEL_HINT = (
    "set data.label_base to the index of the label file's first class (0 or 1), or, if the"
    " integers refer to custom classes, list those in data.classes"
)


def get_class_name(label: int | str | None, classes: ClassList, sample: Sample) -> str | None:
    """Convert an integer `label` to a class name, which can be looked up in any class list.

    Raises:
        InputError: `label` is not an index into `classes`.
    """
    if not isinstance(label, int):
        return label
    if not 0 <= label < len(classes):
        raise InputError(
            f"data.labels: the label of {sample.name} (index {label}) lies outside the surrogates'"
            f" {len(classes)} classes; {_LABEL_HINT}"
        )
    return classes.get_unique_name(label)


def resolve_labels(
    samples: Sequence[Sample],
    class_names: Sequence[str | None],
    pool: Sequence[Classifier],
    data: DataConfig,
) -> list[int] | None:
    """Convert the labels to the pool's class indices, and compare them with its predictions.

    Args:
        samples: The audited images.
        class_names: Each sample's label, or None if it has none.
        pool: The surrogates.
        data: The settings for reading the images.

    Returns:
        Each sample's class index or UNKNOWN_CLASS; None if the labels use a different class list.

    Raises:
        InputError: Integer labels are off by one, or are unrelated to the pool's predictions.
    """
    indices = [pool[0].classes.find_index(name) if name else UNKNOWN_CLASS for name in class_names]
    labels = [index for index in indices if index is not None]
    if len(labels) < len(indices):
        return None
    offsets = _count_prediction_offsets(samples, labels, pool, data)
    image_count, off_by_one_count = offsets.total(), max(offsets[-1], offsets[1])
    is_unrelated = image_count >= 5 and offsets[0] <= image_count / 10
    if not any(isinstance(sample.label, int) for sample in samples):
        return None if is_unrelated else labels
    if off_by_one_count > 2 * offsets[0] and off_by_one_count >= image_count / 2:
        direction, label_base = ("higher", 1) if offsets[-1] > offsets[1] else ("lower", 0)
        raise InputError(
            f"data.label_base: the labels are one {direction} than the surrogates' predictions on"
            f" {off_by_one_count} of {image_count} clean images; set label_base = {label_base}"
        )
    if is_unrelated:
        raise InputError(
            f"data.labels: the surrogates agree with {offsets[0]} of {image_count} labels;"
            f" {_LABEL_HINT}"
        )
    return labels


def _count_prediction_offsets(
    samples: Sequence[Sample], labels: Sequence[int], pool: Sequence[Classifier], data: DataConfig
) -> Counter[int]:
    """Count the values of prediction minus label on evenly spaced images, until most agree."""
    labelled = [pair for pair in zip(samples, labels, strict=True) if pair[1] != UNKNOWN_CLASS]
    stride = max(1, len(labelled) // _MAX_CHECKED_IMAGES)
    offsets: Counter[int] = Counter()
    for sample, label in labelled[::stride][:_MAX_CHECKED_IMAGES]:
        with suppress(UnreadableImageError), torch.no_grad():
            image = convert_to_tensor(read_image(sample.path, data.size, data.fit)[None]) / 255
            offsets[int(torch.stack([model(image) for model in pool]).sum(0).argmax()) - label] += 1
        if offsets.total() >= _MIN_CHECKED_IMAGES and offsets[0] > offsets.total() / 2:
            break
    return offsets
