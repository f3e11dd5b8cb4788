"""Loss functions. An untargeted attack maximizes the loss, and a targeted attack minimizes it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass
class Loss:
    """Base class of loss functions. Subclasses override `__call__`."""

    def __call__(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Compute the per-image loss.

        Args:
            logits: Shape (N, classes).
            classes: Labels, or the target classes of a targeted attack, shape (N,).

        Returns:
            Shape (N,). A value increases as the image's class becomes less likely.
        """
        raise NotImplementedError


class CrossEntropy(Loss):
    """Cross-entropy, as in the paper."""

    def __call__(self, logits: Tensor, classes: Tensor) -> Tensor:
        return compute_cross_entropy(logits, classes)


class Logit(Loss):
    """The negated class logit, which does not saturate: for long targeted attacks."""

    def __call__(self, logits: Tensor, classes: Tensor) -> Tensor:
        return -_gather_class_logits(logits, classes)


def compute_cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the cross-entropy, shape (N,), with a nonzero gradient at any confidence."""
    # Computed from the margin: in the usual form, a confident model's p - 1 rounds to zero.
    other_logsumexp = logits.scatter(1, classes[:, None], -torch.inf).logsumexp(1)
    margin = _gather_class_logits(logits, classes) - other_logsumexp
    # Too small to change the value, but it keeps a gradient where that of logsigmoid underflows.
    min_slope: float = torch.finfo(logits.dtype).tiny ** 0.5
    return -F.logsigmoid(margin) - min_slope * margin


def _gather_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


LOSSES: dict[str, type[Loss]] = {"ce": CrossEntropy, "logit": Logit}
