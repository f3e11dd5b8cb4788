"""Ghost networks: randomly erode a surrogate's skip connections or features in each pass."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sea_eval.attackers.options import Range, Share
from sea_eval.attackers.prepare import PreparedModel
from sea_eval.attackers.run import Run, TensorFunction
from sea_eval.attackers.techniques.base import Technique
from sea_eval.errors import InputError

# The published erosion strengths, by a regular expression for the model's name.
_PUBLISHED_SKIP_STRENGTHS = {
    r"\bresnet-?50\b": 0.22,
    r"\bresnet-?101\b": 0.16,
    r"\b(fb)?resnet(_v2_|-)?152\b": 0.12,
    "inception_resnet_v2": 0.08,
}
_PUBLISHED_DROPOUT_RATES = {"inception_v4": 0.012}
_DEFAULT_DROPOUT_RATE = 0.006

_ADD_FUNCTIONS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__}
_LAYER_FUNCTIONS = {torch.conv2d, F.linear}


@dataclass
class Ghost(Technique):
    """Ghost networks: randomly scales skip connections, or applies dropout if there are none."""

    order = 80

    # None selects a default for the architecture.
    skip: Share | None = None  # each channel is scaled by a factor within 1 ± skip
    dropout: Annotated[float, Range(0, 0.9)] | None = None

    def forward(
        self, run: Run, model: PreparedModel, points: Tensor, inner: TensorFunction
    ) -> Tensor:
        structure = analyze_structure(model, points)
        if structure.skip_count:
            # This formula is within 0.01 of the published strengths of the three ResNets.
            default = min(0.22, 0.88 / structure.skip_count**0.5)
            strength = _choose_strength(self.skip, _PUBLISHED_SKIP_STRENGTHS, model.name, default)
            with _SkipConnectionMode(partial(_sample_skip_noise, run, strength)):
                return inner(points)
        if not structure.block_names:
            raise InputError(
                f"technique 'ghost' found no skip connections or convolutions in surrogate"
                f" {model.name}; remove the technique or the surrogate"
            )
        rate = _choose_strength(
            self.dropout, _PUBLISHED_DROPOUT_RATES, model.name, _DEFAULT_DROPOUT_RATE
        )

        def apply_dropout(name: str, features: Tensor) -> Tensor:
            return features * (run.draws.uniform("ghost", features) >= 2 * rate - 1) / (1 - rate)

        with _register_output_hooks(model.module, structure.block_names, apply_dropout):
            return inner(points)


@dataclass(frozen=True)
class ModelStructure:
    """Where a model can be eroded.

    Attributes:
        skip_count: The number of skip connections.
        block_names: The module names of the stem's layers and of the blocks that follow it.
    """

    skip_count: int
    block_names: list[str]


_structure_cache: WeakKeyDictionary[object, ModelStructure] = WeakKeyDictionary()


def analyze_structure(model: PreparedModel, inputs: Tensor) -> ModelStructure:
    """Return the structure of `model`. The first call runs it on the first image of `inputs`."""
    cache_key = model.source or model
    if cache_key not in _structure_cache:
        skip_mode = _SkipConnectionMode(torch.zeros_like)
        spatial_names: set[str] = set()

        def record_spatial_output(name: str, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim == 4:
                spatial_names.add(name)

        layers = dict(model.module.named_modules())
        if not any(isinstance(layer, torch.jit.ScriptModule) for layer in layers.values()):
            with (
                torch.no_grad(),
                skip_mode,
                _register_output_hooks(model.module, list(layers), record_spatial_output),
            ):
                model(inputs[:1])
        block_names = list(_iter_block_names(model.module, "", spatial_names))
        _structure_cache[cache_key] = ModelStructure(skip_mode.skip_count, block_names)
    return _structure_cache[cache_key]


def _iter_block_names(module: nn.Module, path: str, spatial_names: set[str]) -> Iterator[str]:
    """Yield the outermost convolutional modules that output feature maps, except Sequentials."""
    if path not in spatial_names or isinstance(module, nn.Sequential):
        for name, child in module.named_children():
            yield from _iter_block_names(child, f"{path}.{name}".lstrip("."), spatial_names)
    elif any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        yield path


def _choose_strength(
    configured: float | None, published: dict[str, float], model_name: str, default: float
) -> float:
    """Return the configured strength, else the one published for the model, else `default`."""
    matches = (value for pattern, value in published.items() if re.search(pattern, model_name))
    return next(matches, default) if configured is None else configured


def _sample_skip_noise(run: Run, strength: float, features: Tensor) -> Tensor:
    """Return `features` times a random factor within ±`strength` for each image and channel."""
    if features.ndim == 3:  # (N, tokens, C)
        per_channel = features[:, :1]
    elif features.shape[1] == features.shape[2] != features.shape[3]:  # (N, H, W, C)
        per_channel = features[:, :1, :1]
    else:
        per_channel = features[:, :, :1, :1]
    return strength * run.draws.uniform("ghost", per_channel) * features


@contextmanager
def _register_output_hooks(
    module: nn.Module, names: list[str], hook: Callable[[str, Any], Tensor | None]
) -> Iterator[None]:
    """Call `hook(name, output)` after each named submodule, in this thread's passes only."""
    thread_id = threading.get_ident()  # attacks in other threads may share the model

    def call_hook(name: str, layer: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        return hook(name, output) if threading.get_ident() == thread_id else None

    with ExitStack() as handles:
        for name in names:
            handles.enter_context(
                module.get_submodule(name).register_forward_hook(partial(call_hook, name))
            )
        yield


class _SkipConnectionMode(TorchFunctionMode):
    """Counts skip connections, and adds `compute_noise(skip features)` to each.

    Of two summands, the skip connection is the one preceded by fewer layers. This works for any
    architecture.
    """

    def __init__(self, compute_noise: Callable[[Tensor], Tensor]) -> None:
        self.skip_count = 0
        self._compute_noise = compute_noise
        self._depths: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operands = args[0] if args and isinstance(args[0], list | tuple) else args
        depths = [self._depths.get(value, 0) for value in operands if isinstance(value, Tensor)]
        if func in _ADD_FUNCTIONS and len(depths) == 2 and 0 < min(depths) < max(depths):
            first, second = args
            if first.shape == second.shape and first.ndim in (3, 4):
                self.skip_count += 1
                # Added to the second summand, because the first may be modified in place.
                args = (first, second + self._compute_noise(args[depths.index(min(depths))]))
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, list | tuple) else (result,):
            if isinstance(output, Tensor):
                self._depths[output] = max(depths, default=0) + (func in _LAYER_FUNCTIONS)
        return result
