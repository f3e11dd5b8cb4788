"""ReLUs whose derivative the `soft-relu` technique can smooth, in any prepared model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sea_eval.attackers.runtime.frozen_layers import PackedReLU

_sharpness: ContextVar[float | None] = ContextVar("sharpness", default=None)


class SoftReLU(nn.ReLU):
    """A ReLU with a smooth derivative on feature maps within `soften_relu_gradients`."""

    def forward(self, input: Tensor) -> Any:
        if (sharpness := _sharpness.get()) and input.ndim == 4 and input.requires_grad:
            return SoftReLUFunction.apply(input, self.inplace, sharpness)
        return super().forward(input)


class SoftPackedReLU(SoftReLU, PackedReLU):
    """A `SoftReLU` that runs as a `PackedReLU` while its derivative is not smoothed."""


def install_soft_relus(model: nn.Module) -> None:
    """Convert the ReLU modules of `model` to `SoftReLU`, in place. Their outputs do not change."""
    for layer in model.modules():
        if type(layer) in (nn.ReLU, PackedReLU):
            layer.__class__ = SoftPackedReLU if isinstance(layer, PackedReLU) else SoftReLU


@contextmanager
def soften_relu_gradients(sharpness: float | None) -> Iterator[None]:
    """Give `SoftReLU` a smooth derivative in this thread's passes, unless `sharpness` is None."""
    token = _sharpness.set(sharpness)
    try:
        yield
    finally:
        _sharpness.reset(token)


class SoftReLUFunction(torch.autograd.Function):
    """A ReLU with the derivative sigmoid(sharpness · x / rms(x)), per image."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, inplace: bool, sharpness: float) -> Tensor:
        norm_dtype = torch.promote_types(features.dtype, torch.float32)
        norm = torch.linalg.vector_norm(features, dim=(1, 2, 3), keepdim=True, dtype=norm_dtype)
        scale = sharpness * features[0].numel() ** 0.5 / norm
        scale = scale.clamp_max(torch.finfo(features.dtype).max).to(features.dtype)
        ctx.save_for_backward((features * scale).sigmoid_())
        if inplace:
            ctx.mark_dirty(features)
        return F.relu(features, inplace)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient, None, None
