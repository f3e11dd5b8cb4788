"""Measures the gradient diversity of an attack's surrogates, within and across steps."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import torch
from torch import Tensor

from sea_eval.attackers.attack import Attack
from sea_eval.attackers.run import Run, compute_gradient
from sea_eval.attackers.validation import ClassIndices
from sea_eval.errors import InputError


@dataclass(frozen=True)
class Diversity:
    """Mean cosine similarities between the surrogates' gradients. Lower is more diverse.

    Attributes:
        within: The paper's D_i, between the surrogates of one step. None if `per_step` is 1.
        across: The paper's D_c, between the mean gradients of consecutive steps. None if `steps`
            is 1.
        within_signs: `within`, computed on the gradients' signs.
        across_signs: `across`, computed on the gradients' signs.
        expected_models: The expected number of distinct surrogates per image. None if the
            selection has no formula for it.
        realised_models: The observed mean number of distinct surrogates per image.
    """

    within: float | None
    across: float | None
    within_signs: float | None
    across_signs: float | None
    expected_models: float | None
    realised_models: float


def measure_diversity(
    attack: Attack,
    images: Tensor,
    labels: ClassIndices = None,
    targets: ClassIndices = None,
    *,
    on_step: Callable[[float], None] | None = None,
) -> Diversity:
    """Run `attack`, and also compute each selected surrogate's gradient in every step.

    Args:
        attack: The attack to measure.
        images: Shape (N, 3, H, W); uint8, or floating point in [0, 1].
        labels: Class indices, as in `Attack.__call__`.
        targets: Target classes, as in `Attack.__call__`.
        on_step: A progress callback, as in `Attack.__call__`.

    Returns:
        The means over all images and steps. The gradients are computed without techniques.

    Raises:
        InputError: `images` is empty, or `attack` rejects an argument.
    """
    recorder, settings = _SimilarityRecorder(), attack.settings
    attack(images, labels, targets, on_step=on_step, observer=recorder)
    if not recorder.model_indices:
        raise InputError("images is empty; measuring diversity requires at least one image")
    return Diversity(
        within=recorder.compute_mean("within"),
        across=recorder.compute_mean("across"),
        within_signs=recorder.compute_mean("within_signs"),
        across_signs=recorder.compute_mean("across_signs"),
        expected_models=settings.build_components().selection.compute_expected_model_count(
            len(attack.surrogates), settings.per_step, settings.steps
        ),
        realised_models=fmean(map(len, recorder.model_indices.values())),
    )


class _SimilarityRecorder:
    """A step observer. It records by image key, so that a retried batch is not counted twice."""

    _previous_mean_gradient: Tensor

    def __init__(self) -> None:
        self.cosines: dict[int, dict[str, list[float]]] = {}  # by image key, then by metric
        self.model_indices: dict[int, set[int]] = {}

    def __call__(self, run: Run) -> None:
        for image_key in run.image_keys:
            if run.step == 0:
                self.cosines[image_key], self.model_indices[image_key] = {}, set()
            self.model_indices[image_key].update(run.models)
        gradients = [_compute_flat_gradient(run, index) for index in run.models]
        for first, second in combinations(gradients, 2):
            self._record_cosines(run, "within", first, second)
        mean_gradient = torch.stack(gradients).mean(0)
        if run.step:
            self._record_cosines(run, "across", self._previous_mean_gradient, mean_gradient)
        self._previous_mean_gradient = mean_gradient

    def compute_mean(self, metric: str) -> float | None:
        """Return the mean cosine of `metric`, or None if none was recorded."""
        cosines = [
            cosine for by_metric in self.cosines.values() for cosine in by_metric.get(metric, [])
        ]
        return fmean(cosines) if cosines else None

    def _record_cosines(self, run: Run, metric: str, first: Tensor, second: Tensor) -> None:
        pairs = {metric: (first, second), f"{metric}_signs": (first.sign(), second.sign())}
        for name, pair in pairs.items():
            cosines = torch.cosine_similarity(*pair, eps=1e-100).tolist()
            for image_key, cosine in dict(zip(run.image_keys, cosines, strict=True)).items():
                self.cosines[image_key].setdefault(name, []).append(cosine)


def _compute_flat_gradient(run: Run, model_index: int) -> Tensor:
    """Return one surrogate's gradient without techniques, shape (N, 3 * H * W)."""
    model = run.models[model_index]
    gradient = compute_gradient(lambda inputs: run.loss(model(inputs)), run.images)
    # In float32 the square of a confident model's gradient would underflow.
    return gradient.flatten(1).cpu().double()
