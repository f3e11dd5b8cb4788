"""Traces a surrogate into a static graph of tensor operations, with its backward rules as nodes.

The graph runs no hooks and reads no context, so it can be fused, compiled or captured.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from sea_eval.attackers.runtime.backward_rules import BackwardRules, find_branches
from sea_eval.attackers.runtime.frozen_layers import FrozenConv, MemoryEfficientPool
from sea_eval.attackers.runtime.soft_relu import SoftReLU, SoftReLUFunction
from sea_eval.zoo.classifier import extract_logits, resize_images

_HOOK_ATTRIBUTES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)


class StaticGraph(NamedTuple):
    """A traced surrogate, and the value that each of its nodes had on the probe image."""

    module: fx.GraphModule
    values: dict[fx.Node, Any]


def trace_model(model: nn.Module, probe: Tensor, rules: BackwardRules) -> StaticGraph:
    """Trace `model`, sharing its weights, and insert `rules`. Call it under the model's autocast.

    Args:
        model: An optimized copy of a surrogate.
        probe: One image, shape (1, 3, H, W). The graph accepts any number of images of that size.
        rules: The modifications of the backward pass.

    Raises:
        Exception: The model has hooks, input-dependent control flow or a custom backward pass, or a
            rule has no node.
    """
    if any(getattr(layer, name) for layer in model.modules() for name in _HOOK_ATTRIBUTES):
        raise ValueError("a static graph would drop the model's hooks")
    module = fx.GraphModule(model, _Tracer().trace(model))
    recorder = _RecordingInterpreter(module)
    logits = recorder.run(probe.detach().requires_grad_().clone())
    if rules.relu_sharpness:
        for node in module.graph.find_nodes(op="call_function", target=apply_relu):
            if recorder.env[node].ndim == 4 and recorder.env[node].requires_grad:
                node.target, node.args = apply_soft_relu, (node.args[0], rules.relu_sharpness)
    if rules.branch_factor is not None:
        for branch in find_branches(logits):
            node = recorder.node_by_grad_fn[branch]
            recorder.env[_insert_gradient_scale(node, rules.branch_factor)] = recorder.env[node]
    module.recompile()
    return StaticGraph(module, recorder.env)


def apply_relu(features: Tensor) -> Tensor:
    """Apply a traced ReLU module. `soft-relu` replaces this function, but not `torch.relu`."""
    return features.relu()


def apply_soft_relu(features: Tensor, sharpness: float) -> Any:
    """Apply a ReLU with a smooth derivative."""
    return SoftReLUFunction.apply(features, False, sharpness)


def scale_gradient(features: Tensor, factor: float) -> Any:
    """Return `features`, and multiply their gradient by `factor`."""
    return _ScaleGradientFunction.apply(features, factor)


class _ScaleGradientFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def _insert_gradient_scale(node: fx.Node, factor: float) -> fx.Node:
    with node.graph.inserting_after(node):
        scaled = node.graph.call_function(scale_gradient, (node, factor))
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)
    return scaled


class _Tracer(fx.Tracer):
    """Traces convolutions, ReLUs and pooling to functions, bypassing their CPU subclasses.

    Tracing patches `nn.Module` for the whole process, so other threads' calls are passed through.
    """

    def __init__(self) -> None:
        # The classifier's helper functions branch on shapes and types, so they are not traced.
        super().__init__(autowrap_functions=(extract_logits, resize_images))
        self._thread_id = threading.get_ident()

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        # Gradients are off in a `no_grad` block and in the forward of an `autograd.Function`.
        if not torch.is_grad_enabled():
            raise ValueError("a static graph would drop a no_grad block or a custom backward pass")
        return super().create_node(*args, **kwargs)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if type(m) in (nn.Conv2d, nn.Identity):
            return False
        return isinstance(m, nn.Conv2d) or super().is_leaf_module(m, module_qualified_name)

    def call_module(
        self, m: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if threading.get_ident() != self._thread_id:
            return forward(*args, **kwargs)
        if isinstance(m, SoftReLU):
            return self.create_proxy("call_function", apply_relu, args, {})
        if isinstance(m, FrozenConv | MemoryEfficientPool):
            return type(m).__bases__[-1].forward(m, *args)  # type: ignore[attr-defined]
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread_id:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)


class _RecordingInterpreter(fx.Interpreter):
    """Runs a graph, and maps each autograd node to the graph node that created it."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.node_by_grad_fn: dict[Any, fx.Node] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        self.node_by_grad_fn.setdefault(getattr(value, "grad_fn", None), n)
        return value
