"""Frozen GPU layers that fuse adjacent operations into single cuDNN and cuBLAS kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sea_eval.attackers.runtime.frozen_layers import create_placeholder


class ConvGeometry(NamedTuple):
    """The arguments of `torch.conv2d` that follow `bias`."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def run_fused_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *geometry: Any,
    residual: Tensor | None = None,
    relu: bool = False,
    gradient_scales: tuple[Tensor | float, ...] = (),
) -> Any:
    """Compute a convolution, and optionally add `residual` and apply a ReLU.

    Args:
        features: Shape (N, C, H, W), channels-last.
        weight: As in `torch.conv2d`. Its dtype is the result's.
        bias: As in `torch.conv2d`.
        geometry: The fields of `ConvGeometry`.
        residual: A tensor with the result's shape and dtype. It requires `relu`.
        relu: Whether to apply a ReLU last.
        gradient_scales: Factors on the gradient of `features`, as numbers or with shape (C, 1, 1).
            They are applied to the weight, which is much smaller.
    """
    layer = (weight, bias, ConvGeometry(*geometry), relu, gradient_scales)
    return _FusedConvFunction.apply(features.to(weight.dtype), residual, layer)


def run_fused_norm(
    shift: Tensor, features: Tensor, scale: Tensor, relu: bool = False, defer_scale: bool = False
) -> Any:
    """Compute `torch.addcmul(shift, features, scale)`, and optionally apply a ReLU.

    With `defer_scale` the gradient omits `scale`, which a later convolution applies instead.
    """
    return _FusedNormFunction.apply(features, (shift, scale, relu, defer_scale))


class _FusedConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, residual: Tensor | None, layer: Any) -> Tensor:
        weight, bias, geometry, relu, _ = ctx.layer = layer
        ctx.input_shape = features.shape
        output: Tensor
        if residual is None and bias is not None and _use_matrix_product(weight, geometry):
            # Unlike conv2d, a matrix product adds the bias in the same kernel.
            addmm = torch._addmm_activation if relu else torch.addmm
            rows = addmm(bias, _flatten_pixels(features), weight.flatten(1).T)
            output = _unflatten_pixels(rows, features.shape).detach()
        elif not (relu and features.is_cuda):
            output = torch.conv2d(features, weight, bias, *geometry)
            output = output if residual is None else output.add_(residual)
            output = output.relu_() if relu else output
        elif residual is None:
            output = torch.cudnn_convolution_relu(features, weight, bias, *geometry)
        else:
            output = torch.cudnn_convolution_add_relu(
                features, weight, residual, 1, bias, *geometry
            )
        _save_relu_output(ctx, output, relu)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        weight, _, geometry, _, gradient_scales = ctx.layer
        gradient = _apply_relu_derivative(ctx, gradient)
        for scale in gradient_scales:
            weight = weight * scale
        if _use_matrix_product(weight, geometry):
            rows = _flatten_pixels(gradient) @ weight.flatten(1)
            input_gradient = _unflatten_pixels(rows, gradient.shape)
        else:
            placeholder = create_placeholder(ctx.input_shape, gradient.dtype, gradient.device)
            input_gradient = torch.ops.aten.convolution_backward(
                *(gradient, placeholder, weight, None, *geometry[:3], False, (0, 0)),
                *(geometry.groups, (True, False, False)),
            )[0]
        return input_gradient, gradient if ctx.needs_input_grad[1] else None, None


class _FusedNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, layer: Any) -> Tensor:
        shift, scale, relu, _ = ctx.layer = layer
        output = torch.addcmul(shift, features, scale)
        _save_relu_output(ctx, output.relu_() if relu else output, relu)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _, scale, _, defer_scale = ctx.layer
        gradient = _apply_relu_derivative(ctx, gradient)
        return gradient if defer_scale else gradient * scale, None


def _save_relu_output(ctx: Any, output: Tensor, relu: bool) -> None:
    if relu and ctx.needs_input_grad[0]:
        ctx.save_for_backward(output)


def _apply_relu_derivative(ctx: Any, gradient: Tensor) -> Tensor:
    for output in ctx.saved_tensors:
        gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
    return gradient


def _use_matrix_product(weight: Tensor, geometry: ConvGeometry) -> bool:
    """Return whether this is a 1×1 convolution, outside float32, where only cuDNN uses TF32."""
    is_pointwise = weight.shape[2:] == (1, 1) and geometry == ((1, 1), (0, 0), (1, 1), 1)
    return is_pointwise and weight.dtype != torch.float32


def _flatten_pixels(features: Tensor) -> Tensor:
    """Reshape (N, C, H, W) to (N·H·W, C). It copies nothing if `features` is channels-last."""
    return features.permute(0, 2, 3, 1).flatten(0, 2)


def _unflatten_pixels(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows.view(shape[0], *shape[2:], -1).permute(0, 3, 1, 2)
