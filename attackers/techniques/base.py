"""The base classes of techniques, and their hooks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sea_eval.attackers.prepare import PreparedModel
from sea_eval.attackers.run import Run, TensorFunction


@dataclass
class Technique:
    """Base class of techniques. Every hook defaults to the identity, so techniques compose.

    A subclass's dataclass fields are its settings. Each batch gets a new instance.

    Attributes:
        order: Techniques are sorted by it, regardless of their order in the settings. The
            `gradient` hook of a lower value wraps that of a higher one.
        implied_settings: Values of `AttackSettings` fields that the technique sets.
        requires_momentum: Whether `momentum` must be above 0.
        requires_single_gradient: Whether its state assumes one `gradient` call per step.
    """

    order: ClassVar[int] = 55
    implied_settings: ClassVar[Mapping[str, float]] = {}
    requires_momentum: ClassVar[bool] = False
    requires_single_gradient: ClassVar[bool] = False

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        """Compute the gradient at `points`.

        Args:
            run: The state of the batch.
            points: Model inputs, shape (N, 3, H, W).
            inner: Returns the gradient at its argument, with the remaining techniques applied.
                It may be called any number of times.

        Returns:
            The gradient, shaped like `points`.
        """
        return inner(points)

    def model(self, run: Run, model: PreparedModel) -> PreparedModel:
        """Return the variant of `model`, one of this step's surrogates, for the next pass."""
        return model

    def forward(
        self, run: Run, model: PreparedModel, points: Tensor, inner: TensorFunction
    ) -> Tensor:
        """Run the forward pass of one surrogate.

        Args:
            run: The state of the batch.
            model: The surrogate, as returned by the `model` hooks.
            points: Model inputs, shape (N, 3, H, W).
            inner: Returns the surrogate's logits, with the techniques of lower `order` applied.

        Returns:
            Logits of shape (N, classes).
        """
        return inner(points)

    def smooth(self, run: Run, gradient: Tensor) -> Tensor:
        """Postprocess `gradient`, shape (N, 3, H, W), before it is normalized."""
        return gradient

    def finish(self, run: Run, images: Tensor) -> Tensor:
        """Postprocess the final `images`, shape (N, 3, H, W). The loop then projects the result."""
        return images


class Transform(Technique):
    """Base class of differentiable input transforms. Subclasses override `transform`."""

    def transform(self, run: Run, points: Tensor) -> Tensor:
        """Transform the surrogates' input.

        Args:
            run: The state of the batch. Take random numbers from `run.draws`.
            points: Model inputs, shape (N, 3, H, W).

        Returns:
            The transformed inputs, differentiable with respect to `points`.
        """
        raise NotImplementedError

    def gradient(self, run: Run, points: Tensor, inner: TensorFunction) -> Tensor:
        points = points.detach().requires_grad_()
        transformed = self.transform(run, points)
        return torch.autograd.grad(transformed, points, inner(transformed.detach()))[0]


def average_gradients(compute_gradient: Callable[[int], Tensor], count: int) -> Tensor:
    """Average `compute_gradient(index)` over `count` copies, one at a time in constant memory."""
    return sum(map(compute_gradient, range(1, count)), start=compute_gradient(0)) / count
