"""Rewrites a frozen model into an equivalent one that uses less time and memory."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sea_eval.attackers.runtime.autograd_graph import iter_nodes_topologically
from sea_eval.attackers.runtime.frozen_layers import (
    MEMORY_EFFICIENT_LAYERS,
    FrozenBatchNorm,
    FrozenConv,
)

# On an accelerator, a layer written in Python would cost more time than it saves.
CUSTOM_LAYER_DEVICE_TYPES = ("cpu",)


def optimize_layers(model: nn.Module, probe: Tensor, use_half: bool) -> None:
    """Fuse batch normalization into convolutions, and substitute the frozen layers, in place.

    Args:
        model: A frozen copy of a surrogate, in eval mode.
        probe: One image, shape (1, 3, H, W). A forward pass on it shows which normalization
            follows which convolution, so `model` does not need to be traceable.
        use_half: Whether the weights will be converted to half precision.
    """
    from timm.layers import BatchNormAct2d, Conv2dSame  # type: ignore[attr-defined]

    # Exact types only: a subclass may compute something else, such as weight standardization.
    convs: list[Any] = [
        layer for layer in model.modules() if type(layer) in (nn.Conv2d, Conv2dSame)
    ]
    norms: list[Any] = [
        layer
        for layer in model.modules()
        if type(layer) in (nn.BatchNorm2d, BatchNormAct2d) and layer.running_var is not None
    ]
    conv_by_norm, output_shapes = _find_fusable_pairs(model, probe, convs, norms)
    use_custom_layers = probe.device.type in CUSTOM_LAYER_DEVICE_TYPES
    # Only in full precision on the CPU can the copy share weights with the user's model. Where
    # the weights are much larger than the output, not fusing saves much memory for little time.
    shared_convs = {
        conv
        for conv, shape in output_shapes.items()
        if use_custom_layers and not use_half and conv.weight.numel() > 2 * shape.numel()
    }
    replacements: dict[nn.Module, nn.Module] = {}
    for norm in norms:
        scale, shift = _compute_scale_and_shift(norm)
        activation = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        if norm in conv_by_norm and conv_by_norm[norm] not in shared_convs:
            _fuse_into_conv(conv_by_norm[norm], scale, shift)
            replacements[norm] = activation
        else:
            replacements[norm] = nn.Sequential(FrozenBatchNorm(scale, shift), activation)
    for layer in list(model.modules()):
        if use_custom_layers and layer in output_shapes and _is_zero_padded_conv(layer):
            layer.__class__ = FrozenConv
        if use_custom_layers and type(layer) in MEMORY_EFFICIENT_LAYERS:
            layer.__class__ = MEMORY_EFFICIENT_LAYERS[type(layer)]
        if isinstance(layer, nn.SiLU | nn.Hardswish):
            layer.inplace = False  # in place, they first copy their input for the backward pass
        if isinstance(layer, nn.Conv2d) and layer not in shared_convs:
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
        for name, child in layer._modules.items():
            if child in replacements:
                layer._modules[name] = replacements[child]


def _is_zero_padded_conv(layer: nn.Module) -> bool:
    """Return whether `layer` is exactly an `nn.Conv2d`, with numeric zero padding."""
    return (
        type(layer) is nn.Conv2d
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


def _compute_scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    weight, bias = (norm.weight, norm.bias) if norm.affine else (1, 0)
    scale = weight * torch.rsqrt(norm.running_var + norm.eps)
    return scale, bias - norm.running_mean * scale


def _fuse_into_conv(conv: Any, scale: Tensor, shift: Tensor) -> None:
    bias = shift if conv.bias is None else shift + scale * conv.bias
    conv.weight = nn.Parameter(conv.weight * scale[:, None, None, None], requires_grad=False)
    conv.bias = nn.Parameter(bias, requires_grad=False)


def _find_fusable_pairs(
    model: nn.Module, probe: Tensor, convs: list[nn.Module], norms: list[nn.Module]
) -> tuple[dict[nn.Module, nn.Module], dict[Any, torch.Size]]:
    """Run `model` on `probe` to find each norm that is the only consumer of a convolution.

    Returns:
        The convolution of each such norm, and the output shape of each convolution that ran.
    """
    nodes: defaultdict[nn.Module, list[Any]] = defaultdict(list)  # one autograd node per call
    output_shapes: dict[nn.Module, torch.Size] = {}

    def record_conv_output(conv: nn.Module, inputs: Any, output: Tensor) -> None:
        nodes[conv].append(output.grad_fn)
        output_shapes[conv] = output.shape

    def record_norm_input(norm: nn.Module, inputs: Any) -> None:
        nodes[norm].append(inputs[0].grad_fn)

    with ExitStack() as hooks:
        for conv in convs:
            hooks.enter_context(conv.register_forward_hook(record_conv_output))
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(record_norm_input))
        root = model(probe.detach().requires_grad_().clone()).grad_fn
    consumer_counts = Counter(
        source for _, input_nodes in iter_nodes_topologically(root) for source in input_nodes
    )
    sole_nodes = {layer: calls[0] for layer, calls in nodes.items() if len(calls) == 1}
    conv_by_node = {
        sole_nodes[conv]: conv for conv in convs if consumer_counts[sole_nodes.get(conv)] == 1
    }
    return {
        norm: conv_by_node[sole_nodes[norm]]
        for norm in norms
        if sole_nodes.get(norm) in conv_by_node
    }, output_shapes
