"""Compiles a static graph with `torch.compile`, which caches its kernels on disk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from sea_eval.attackers.runtime.devices import is_out_of_memory
from sea_eval.errors import InputError


def compile_graph(module: fx.GraphModule, model_name: str) -> Callable[[Tensor], Any]:
    """Return `module` as one compiled graph for any batch size. Its first call compiles it.

    The returned function raises `InputError` if PyTorch's compiler fails.
    """
    compiled_module = torch.compile(module, fullgraph=True)

    def run_compiled(inputs: Tensor) -> Any:
        torch._dynamo.maybe_mark_dynamic(inputs, 0)  # a smaller batch must not recompile
        try:
            return compiled_module(inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"compile = true failed for surrogate {model_name}; install a C++ compiler, and"
                f" Triton for CUDA, or set compile = false. PyTorch reports: {error}"
            ) from error

    return run_compiled
