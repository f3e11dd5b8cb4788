"""Techniques that compute the gradient on transformed copies of the input."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional as F

from sea_eval.attackers.options import Count, NonNegativeFloat, Range, Share
from sea_eval.attackers.prepare import PreparedModel
from sea_eval.attackers.run import Run, TensorFunction
from sea_eval.attackers.techniques.base import Technique, Transform, average_gradients
from sea_eval.attackers.techniques.warps import create_device_tensor, resize_into_boxes
from sea_eval.zoo.classifier import resize_images


@dataclass
class SpectrumSimulation(Technique):
    """SSA: averages the gradient over copies with a randomly rescaled DCT spectrum."""

    order = 40

    copies: Count = 20
    noise: NonNegativeFloat = 1.0  # standard deviation, as a multiple of epsilon
    spread: Share = 0.5  # each coefficient is scaled by a factor within 1 ± spread

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        row_dct, column_dct = (
            _build_dct_matrix(size).to(points, non_blocking=points.is_cuda)
            for size in points.shape[2:]
        )

        def sample_gradient(index: int) -> Tensor:
            noisy = points + self.noise * run.epsilon * run.draws.normal("ssa noise", points)
            mask = 1 + self.spread * run.draws.uniform("ssa mask", points)
            return inner(row_dct.T @ (mask * (row_dct @ noisy @ column_dct.T)) @ column_dct)

        return average_gradients(sample_gradient, self.copies)


def _build_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, whose transpose is its inverse."""
    indices = torch.arange(size, dtype=torch.float64)
    return F.normalize(torch.cos(math.pi / size * indices[:, None] * (indices + 0.5)), dim=1)


@dataclass
class ScaleInvariance(Technique):
    """SI: averages the gradient over copies with intensities scaled by 1, 1/2, 1/4 and so on."""

    order = 50

    copies: Count = 5

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        return average_gradients(lambda index: 0.5**index * inner(0.5**index * points), self.copies)


@dataclass
class DiverseInputs(Transform):
    """DI: randomly resizes each image and pads it with zeros."""

    order = 60

    probability: Share = 0.5
    ratio: Annotated[float, Range(1, 4)] = 1.1  # the padded size relative to the image size

    def transform(self, run: Run, points: Tensor) -> Tensor:
        height, width = shape = points.shape[2:]
        boxes = {
            index: (*self._compute_span(height, zoom, top), *self._compute_span(width, zoom, left))
            for index, (sample, zoom, top, left) in enumerate(run.draws.numbers("di", 4))
            if sample < self.probability
        }
        if not boxes:
            return points
        indices = create_device_tensor(list(boxes), torch.long, points.device)
        padded_shape = [int(self.ratio * size) for size in shape]
        padded = resize_into_boxes(points[indices], padded_shape, list(boxes.values()))
        return points.index_copy(0, indices, F.interpolate(padded, shape, mode="bilinear"))

    def _compute_span(self, size: int, zoom: float, shift: float) -> tuple[int, int]:
        """Return the new size and leading padding along one axis, from samples in [0, 1)."""
        padded_size = int(self.ratio * size)
        new_size = size + int(zoom * (padded_size - size))
        return new_size, int(shift * (padded_size - new_size))


@dataclass
class View(Technique):
    """Randomly zooms and shifts each surrogate's input; every other step lowers its resolution."""

    order = 90

    resolution: Annotated[float, Range(0.25, 1)] = 0.7  # as a fraction of the model's input size
    zoom: Annotated[float, Range(1, 4)] = 1.15  # the maximum along each axis
    shift: Annotated[float, Range(0, 0.5)] = 0.025  # maximum padding, as a fraction of the size

    def model(self, run: Run, model: PreparedModel) -> PreparedModel:
        # Counted from the end, so that the last step runs at full resolution.
        is_full_resolution = (run.settings.steps - run.step) % 2
        return model if is_full_resolution else model.reduce_resolution(self.resolution, run.clean)

    def forward(
        self, run: Run, model: PreparedModel, points: Tensor, inner: TensorFunction
    ) -> Tensor:
        height, width = points.shape[2:] if model.input_size is None else (model.input_size,) * 2
        # Downsampling by more than 2 without antialiasing would leave many pixels no gradient.
        if min(points.shape[2:]) > 2 * height:
            points = resize_images(points, (2 * height, 2 * width))
        boxes = [
            (*self._compute_span(height, *samples[:2]), *self._compute_span(width, *samples[2:]))
            for samples in run.draws.numbers("view", 4)
        ]
        return inner(resize_into_boxes(points, (height, width), boxes))

    def _compute_span(self, size: int, zoom: float, shift: float) -> tuple[float, float]:
        """Return the new size and offset along one axis, from samples in [0, 1)."""
        excess = zoom * (self.zoom - 1)
        return size * (1 + excess), size * (self.shift - shift * (excess + 2 * self.shift))
