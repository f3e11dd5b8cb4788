"""Validates the images, class indices and surrogates that a caller passes to the attack."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sea_eval.attackers.prepare import get_model_name
from sea_eval.errors import InputError

# One class index per image, one index for all images, or None if all are missing.
ClassIndices = Tensor | Sequence[int] | int | None

UNKNOWN_CLASS = -1  # the class index of a missing label or target


def convert_to_uint8(images: Tensor) -> Tensor:
    """Quantize `images`, shape (N, 3, H, W) or (N, 1, H, W), to 8 bits.

    Raises:
        InputError: `images` has another shape, or is neither uint8 nor floating point in [0, 1].
    """
    if not isinstance(images, Tensor):
        raise InputError(f"images must be a tensor, not {type(images).__name__}")
    if images.ndim != 4 or images.shape[1] not in (1, 3) or 0 in images.shape[2:]:
        raise InputError(f"images must have shape (N, 3, H, W), not {tuple(images.shape)}")
    if images.dtype == torch.uint8:
        return images
    if not images.is_floating_point():
        raise InputError(f"images must be uint8, or floating point in [0, 1], not {images.dtype}")
    quantized = (images.detach().float() * 255).round()
    if not ((quantized >= 0) & (quantized <= 255)).all():
        raise InputError(
            f"floating-point images must be in [0, 1]; got values from {images.min():.3g} to"
            f" {images.max():.3g}. Pass unnormalized images: each surrogate normalizes its input"
        )
    return quantized.to(torch.uint8)


def convert_to_class_indices(
    parameter_name: str, values: ClassIndices, image_count: int, class_count: int
) -> Tensor:
    """Convert labels or targets to a new CPU tensor of shape (image_count,).

    Args:
        parameter_name: The caller's parameter, for error messages.
        values: The class indices. None becomes `UNKNOWN_CLASS` for every image.
        image_count: The number of images.
        class_count: The number of the surrogates' classes.

    Raises:
        InputError: `values` has the wrong shape or dtype, or an index is out of range.
    """
    indices = torch.as_tensor(UNKNOWN_CLASS if values is None else values, device="cpu")
    if indices.shape not in ((), (image_count,)) or indices.is_floating_point():
        raise InputError(
            f"{parameter_name} must be an integer or integers of shape ({image_count},);"
            f" got shape {tuple(indices.shape)}, dtype {indices.dtype}"
        )
    indices = indices.long().expand(image_count).clone()
    if out_of_range := indices[(indices < UNKNOWN_CLASS) | (indices >= class_count)].tolist():
        raise InputError(
            f"{parameter_name} must be class indices from 0 to {class_count - 1}, because the"
            f" surrogates have {class_count} classes; got {out_of_range[0]}"
        )
    return indices


def validate_surrogates(surrogates: Sequence[nn.Module]) -> list[nn.Module]:
    """Return `surrogates` as a list.

    Raises:
        InputError: `surrogates` is not a sequence of modules, or their class lists differ.
    """
    if isinstance(surrogates, nn.Module) and not isinstance(surrogates, nn.ModuleList):
        raise InputError(
            f"surrogates must be a list of models, not {type(surrogates).__name__};"
            " wrap a single model in a list"
        )
    models = list(surrogates)
    for model in models:
        if not isinstance(model, nn.Module):
            raise InputError(f"surrogates must be torch modules, not {type(model).__name__}")
    with_classes = [model for model in models if hasattr(model, "classes")]
    # Compare primary names only: class lists that differ in their synonyms are equivalent.
    class_names = [getattr(model.classes, "names", model.classes) for model in with_classes]
    validate_matching_classes(with_classes, class_names)
    return models


def validate_matching_classes(surrogates: Sequence[nn.Module], classes: Sequence[object]) -> None:
    """Raise InputError unless `classes`, each surrogate's class names or count, are all equal."""
    for model, model_classes in zip(surrogates, classes, strict=True):
        if model_classes != classes[0]:
            raise InputError(
                f"surrogates {get_model_name(surrogates[0])} and {get_model_name(model)} have"
                " different classes; all surrogates must have the same classes in the same order"
            )
