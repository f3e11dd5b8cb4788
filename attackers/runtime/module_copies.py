"""Copies of a module that share its read-only tensors."""

import copy
from collections.abc import Callable
from itertools import chain

from torch import Tensor, nn


def build_frozen_copy(model: nn.Module, probe: Tensor) -> nn.Module:
    """Copy `model` to the device and dtype of `probe`, in eval mode with frozen parameters."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        dtype = probe.dtype if tensor.is_floating_point() else tensor.dtype
        # Parameters are only read, so they can share memory with the user's model.
        must_copy = tensor.is_inference() or not isinstance(tensor, nn.Parameter)
        return tensor.detach().to(probe.device, dtype, copy=must_copy)

    return copy_module(model, convert_tensor).to(probe.device).eval()


def copy_module(model: nn.Module, convert_tensor: Callable[[Tensor], Tensor]) -> nn.Module:
    """Deep-copy `model`, replacing each of its tensors with the result of `convert_tensor`."""
    memo: dict[int, object] = {id(buffer): convert_tensor(buffer) for buffer in model.buffers()}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(convert_tensor(parameter), requires_grad=False)
    attributes = chain.from_iterable(vars(layer).values() for layer in model.modules())
    memo |= {id(value): convert_tensor(value) for value in attributes if isinstance(value, Tensor)}
    if hasattr(model, "classes"):  # large and never modified, so it is shared
        memo[id(model.classes)] = model.classes
    return copy.deepcopy(model, memo)


def copy_relu_ancestors(module: nn.Module) -> nn.Module:
    """Shallow-copy each ReLU and its ancestors, so that the original's ReLUs are not replaced."""
    if not any(type(layer) is nn.ReLU for layer in module.modules()):
        return module
    duplicate = object.__new__(type(module))  # `copy.copy` would call `__getstate__`
    children = {
        name: None if child is None else copy_relu_ancestors(child)
        for name, child in module._modules.items()
    }
    vars(duplicate).update(vars(module), _modules=children)
    return duplicate
