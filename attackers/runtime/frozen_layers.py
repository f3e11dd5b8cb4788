"""CPU layers for frozen models, which save and compute only what the input gradient requires."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The (filter shape, geometry) of a stride-2 RGB input layer with a 3×3 or 7×7 kernel.
_STEM_SIGNATURES = [
    ((3, size, size), ((2, 2), (size // 2, size // 2), (1, 1), False, (0, 0), 1)) for size in (3, 7)
]


class FrozenConv(nn.Conv2d):
    """A convolution that does not save its input, which only the weight gradient requires."""

    def forward(self, input: Tensor) -> Any:
        return _FrozenConvFunction.apply(input, self)


class _FrozenConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.conv, ctx.input_shape = conv, features.shape
        return nn.Conv2d.forward(conv, features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        conv = ctx.conv
        geometry = (conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)
        if (conv.weight.shape[1:], geometry) in _STEM_SIGNATURES:
            return _compute_stem_gradient(gradient, conv.weight, ctx.input_shape), None
        placeholder = create_placeholder(ctx.input_shape, gradient.dtype, gradient.device)
        if _is_same_padded_depthwise(conv):
            # Expressed as a forward convolution, which PyTorch runs several times as fast.
            if conv.stride != (1, 1):
                placeholder.zero_()[:, :, :: conv.stride[0], :: conv.stride[1]] = gradient
                gradient = placeholder
            flipped_weight = conv.weight.flip(2, 3)
            return F.conv2d(gradient, flipped_weight, None, 1, conv.padding, 1, conv.groups), None
        output_mask = (True, False, False)  # the gradients of input, weight and bias
        return torch.ops.aten.convolution_backward(
            gradient, placeholder, conv.weight, None, *geometry, output_mask
        )[0], None


def create_placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a substitute for an input of which the backward pass reads only shape and layout."""
    return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)


def _is_same_padded_depthwise(conv: Any) -> bool:
    return bool(
        conv.groups == conv.in_channels == conv.out_channels
        and conv.dilation == (1, 1)
        and conv.kernel_size == tuple(2 * padding + 1 for padding in conv.padding)
    )


def _compute_stem_gradient(gradient: Tensor, weight: Tensor, input_shape: torch.Size) -> Tensor:
    """Compute the input gradient of a stride-2 RGB layer as a stride-1 convolution.

    Three channels leave most of a SIMD register unused; the 12 values of a 2×2 block do not.
    """
    kernel = F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2).flip(2, 3).transpose(0, 1)
    blocks = F.conv2d(gradient, kernel, padding=kernel.shape[2] // 2)[:, :, 1:, 1:]
    return F.pixel_shuffle(blocks, 2)[:, :, : input_shape[2], : input_shape[3]]


class MemoryEfficientPool(nn.Module):
    """A pooling mixin that does not save the input, whose values the gradient does not require."""

    def forward(self, input: Tensor) -> Any:
        def pack_tensor(tensor: Tensor) -> Any:
            if tensor.is_floating_point() and tensor.ndim == 4:  # the input, not the max indices
                return partial(create_placeholder, tensor.shape, tensor.dtype, tensor.device)
            return tensor.detach

        with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda unpack: unpack()):
            return super().forward(input)


class MemoryEfficientMaxPool(MemoryEfficientPool, nn.MaxPool2d):
    """Max pooling that does not save its input."""


class MemoryEfficientAvgPool(MemoryEfficientPool, nn.AvgPool2d):
    """Average pooling that does not save its input."""


class PackedReLU(nn.ReLU):
    """A ReLU that saves one bit per activation for the backward pass."""

    def forward(self, input: Tensor) -> Any:
        return _PackedReLUFunction.apply(input, self.inplace)


class _PackedReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, inplace: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(features)
        output = F.relu(features, inplace)
        # Comparisons and boolean arithmetic are several times slower than these dtype conversions.
        mask = output.bool()
        ctx.layout = (mask.shape, mask.stride())
        mask_in_memory_order = mask.as_strided([mask.numel()], [1])
        ctx.save_for_backward(torch.from_numpy(np.packbits(mask_in_memory_order.numpy())))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mask = torch.from_numpy(np.unpackbits(ctx.saved_tensors[0].numpy()))
        return mask.as_strided(*ctx.layout).to(gradient.dtype).mul_(gradient), None


class FrozenBatchNorm(nn.Module):
    """Batch normalization with fixed statistics: a `scale` and a `shift` of shape (channels,)."""

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(scale[:, None, None])
        self.shift = nn.Buffer(shift[:, None, None])

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features, self.scale)


# The subclass that replaces each layer type.
MEMORY_EFFICIENT_LAYERS: dict[type, type] = {
    nn.MaxPool2d: MemoryEfficientMaxPool,
    nn.AvgPool2d: MemoryEfficientAvgPool,
    nn.ReLU: PackedReLU,
}
