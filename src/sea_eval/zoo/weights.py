"""Reads weights files without executing pickled code, and loads them with strict matching."""

import argparse
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sea_eval.errors import InputError

StateDict = dict[str, Tensor]

# The keys under which training scripts nest the weights in a checkpoint.
_CONTAINER_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def read_state_dict(path: Path) -> StateDict:
    """Read the tensors of a safetensors or PyTorch file.

    Raises:
        InputError: The file is unreadable or truncated, or holds pickled code or no tensor.
    """
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load

            return load(path.read_bytes())
        # Training scripts often save their command-line arguments with the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain weights file, and pickled code is never run; "
            "save only the model's state_dict(), with torch.save or as .safetensors"
        ) from error
    except Exception as error:
        raise InputError(
            f"{path} is unreadable, truncated or in an unsupported format ({type(error).__name__});"
            " copy it again, or save the model's state_dict() with torch.save or as .safetensors"
        ) from error
    for key in _CONTAINER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    entries = content.items() if isinstance(content, Mapping) else ()
    if state := {str(name): value for name, value in entries if isinstance(value, Tensor)}:
        return state
    raise InputError(
        f"{path} contains no tensors at the top level or under {', '.join(_CONTAINER_KEYS)};"
        " save the model's state_dict()"
    )


def strip_wrapper_prefixes(state: StateDict) -> StateDict:
    """Remove the key prefixes that DataParallel, torch.compile and Lightning add."""
    for prefix in _WRAPPER_PREFIXES:
        if state and all(name.startswith(prefix) for name in state):
            return strip_wrapper_prefixes(select_prefix(prefix, state))
    return state


def select_prefix(prefix: str, state: StateDict) -> StateDict:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _drop_batch_counters(state: StateDict) -> StateDict:
    """Old files have no batch-normalization counters, and inference does not read them."""
    return {name: state[name] for name in state if not name.endswith("num_batches_tracked")}


def rename_by_position(network: nn.Module, state: StateDict, path: Path) -> StateDict:
    """Give the tensors of `state` the names of those of `network`, matching them by position.

    Raises:
        InputError: The tensors, read from `path`, differ from the network's in number or role.
    """
    expected, actual = _drop_batch_counters(network.state_dict()), _drop_batch_counters(state)
    roles = [[name.rpartition(".")[2] for name in names] for names in (expected, actual)]
    if roles[0] != roles[1]:
        raise InputError(
            f"the {len(actual)} tensors in {path} do not match the model's {len(expected)} in"
            " number or order; check that the file belongs to this model"
        )
    return dict(zip(expected, actual.values(), strict=True))


def load_state_strictly(network: nn.Module, state: StateDict, path: Path) -> None:
    """Copy `state` into `network`, ignoring wrapper prefixes and batch counters.

    Raises:
        InputError: A tensor, read from `path`, is missing, unexpected or has the wrong shape.
    """
    expected, actual = (
        _drop_batch_counters(strip_wrapper_prefixes(tensors))
        for tensors in (network.state_dict(), state)
    )
    mismatches = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [name for name in actual if name not in expected],
        "with the wrong shape": [
            name
            for name in expected
            if name in actual and actual[name].shape != expected[name].shape
        ],
    }
    if details := [
        f"{len(names)} {kind} ({names[0]})" for kind, names in mismatches.items() if names
    ]:
        raise InputError(f"the tensors in {path} do not match the model: {', '.join(details)}")
    for name, tensor in expected.items():
        tensor.copy_(actual[name])


class SkipRandomInit(TorchFunctionMode):
    """Zero-initializes weights in this thread: random initialization dominates construction."""

    _RANDOM_FUNCTIONS = frozenset({"uniform_", "normal_", "kaiming_uniform_", "erfinv_"})

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in self._RANDOM_FUNCTIONS:
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        return func(*args, **kwargs)
