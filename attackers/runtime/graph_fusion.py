"""Rewrites a static graph to use the fused layers, which reduces memory traffic."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from sea_eval.attackers.runtime.fused_layers import ConvGeometry, run_fused_conv, run_fused_norm
from sea_eval.attackers.runtime.static_graph import (
    StaticGraph,
    apply_relu,
    apply_soft_relu,
    scale_gradient,
)


def fuse_operations(static_graph: StaticGraph) -> None:
    """Fuse the graph's operations in place. Its logits and gradient change only by rounding."""
    module, values = static_graph
    _chain_concatenations(module.graph)
    for node in module.graph.nodes:
        if node.target is torch.conv2d and _has_constant_operands(node, 0, values):
            is_standard = len(node.args) == 7 and all(type(arg) is tuple for arg in node.args[3:6])
            if is_standard and values[node.args[1]].dtype == values[node].dtype:
                node.target = run_fused_conv
        elif node.target is torch.addcmul and _has_constant_operands(node, 1, values):
            node.target = run_fused_norm
    for node in list(module.graph.nodes):
        if node.target is scale_gradient:
            _fuse_gradient_scale(node)
        if node.target in (apply_relu, apply_soft_relu):
            _defer_norm_scale(node)
        if node.target is apply_relu:
            _fuse_relu(node, values)
    module.recompile()


def _chain_concatenations(graph: fx.Graph) -> None:
    """Rewrite cat([a, b, c]) as cat([cat([a, b]), c]) where the graph already has the latter.

    A dense block of n layers then sums its gradients in n additions instead of n²/2.
    """
    concatenations: dict[tuple[Any, ...], fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=torch.cat):
        if isinstance(tensors := node.args[0], list | tuple):
            key = (node.args[1:], node.kwargs.get("dim"), *tensors)
            concatenations[key] = node
            if prefix := concatenations.get(key[:-1]):
                node.update_arg(0, [prefix, tensors[-1]])


def _fuse_gradient_scale(node: Any) -> None:
    """Merge a gradient scale into the preceding convolution, unless a residual shares it."""
    conv, factor = node.args
    if _is_single_use(conv, run_fused_conv) and "residual" not in conv.kwargs:
        _add_gradient_scale(conv, factor)
        _remove_node(node)


def _defer_norm_scale(relu: Any) -> None:
    """In norm → ReLU → convolution, move the norm's gradient scale into the convolution."""
    norm, conv = relu.args[0], next(iter(relu.users), relu)
    is_chain = _is_single_use(norm, run_fused_norm) and len(relu.users) == 1
    if is_chain and conv.target is run_fused_conv and ConvGeometry(*conv.args[3:]).groups == 1:
        norm.update_kwarg("defer_scale", True)
        _add_gradient_scale(conv, norm.args[2])


def _fuse_relu(relu: Any, values: dict[fx.Node, Any]) -> None:
    """Merge `relu` into the preceding convolution or norm, including a residual addition."""
    source = relu.args[0]
    if _is_single_use(source, operator.add) and _is_single_use(source.args[0], run_fused_conv):
        conv, residual = source.args
        if "relu" not in conv.kwargs and _has_same_metadata(values[conv], values.get(residual)):
            source.prepend(conv)  # the residual may be computed after the branch
            conv.update_kwarg("residual", residual)
            _remove_node(source)
            source = conv
    if _is_single_use(source, run_fused_conv) or _is_single_use(source, run_fused_norm):
        source.update_kwarg("relu", True)
        _remove_node(relu)


def _add_gradient_scale(conv: Any, scale: Any) -> None:
    conv.update_kwarg("gradient_scales", (*conv.kwargs.get("gradient_scales", ()), scale))


def _remove_node(node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)


def _is_single_use(node: Any, target: Any) -> bool:
    """Return whether `node` calls `target` and has exactly one consumer."""
    return isinstance(node, fx.Node) and node.target is target and len(node.users) == 1


def _has_constant_operands(node: Any, input_index: int, values: dict[fx.Node, Any]) -> bool:
    """Return whether `node` has a 4-D input at `input_index`, and otherwise only constants."""
    features = node.args[input_index]
    return (
        not node.kwargs
        and values[features].ndim == 4
        and all(source.op == "get_attr" for source in node.all_input_nodes if source != features)
    )


def _has_same_metadata(first: Tensor, second: Any) -> bool:
    return isinstance(second, Tensor) and (first.shape, first.dtype) == (second.shape, second.dtype)
