"""Optimized, frozen copies of surrogates, cached per process and verified against a reference."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sea_eval.attackers.runtime.backward_rules import BackwardRules, scale_branch_gradients
from sea_eval.attackers.runtime.batchnorm_fusion import optimize_layers
from sea_eval.attackers.runtime.compilation import compile_graph
from sea_eval.attackers.runtime.devices import HALF_DTYPES, has_free_memory, is_out_of_memory
from sea_eval.attackers.runtime.frozen_layers import FrozenBatchNorm
from sea_eval.attackers.runtime.graph_fusion import fuse_operations
from sea_eval.attackers.runtime.module_copies import (
    build_frozen_copy,
    copy_module,
    copy_relu_ancestors,
)
from sea_eval.attackers.runtime.soft_relu import install_soft_relus, soften_relu_gradients
from sea_eval.attackers.runtime.static_graph import trace_model
from sea_eval.attackers.runtime.verification import (
    compute_probe_outputs,
    create_probe,
    verify_outputs,
)
from sea_eval.errors import InputError
from sea_eval.zoo.classifier import Classifier

logger = logging.getLogger(__name__)

# Scales the gradients inside a network to near the middle of float16's range.
HALF_PRECISION_LOSS_SCALE = 256.0
# Networks with smaller inputs lose too much detail at a reduced resolution.
_MIN_REDUCIBLE_INPUT_SIZE = 192


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """A frozen copy of a surrogate, callable on images.

    Attributes:
        name: The surrogate's name, for messages.
        module: The copied network.
        device: The device that it runs on.
        class_count: The number of logits per image.
        is_optimized: Whether `module` has rewritten layers and takes channels-last inputs.
        use_half: Whether it runs under half-precision autocast.
        is_offloaded: Whether its weights are in host memory; see `load_on_device`.
        source: The cached model from which this temporary copy was derived, if it is one.
        supported_sizes: For each reduced input size that was tried, whether the network runs.
        backward_rules: The modifications of the backward pass.
        execution: How a pass with gradients runs: layer by layer ("eager"), or as a static graph
            that is "fused" into library kernels or "compiled".
        graphs: The static graphs built so far; None where the model must run eagerly.
    """

    name: str
    module: nn.Module
    device: torch.device
    class_count: int = 0
    is_optimized: bool = False
    use_half: bool = False
    is_offloaded: bool = False
    source: "PreparedModel | None" = None
    supported_sizes: dict[int, bool] = field(default_factory=dict)
    backward_rules: BackwardRules = field(default_factory=BackwardRules)
    execution: Literal["eager", "fused", "compiled"] = "eager"
    graphs: dict[object, Callable[[Tensor], Any] | None] = field(default_factory=dict)

    @property
    def input_size(self) -> int | None:
        """The height and width to which the model resizes its input, if it declares one."""
        return self.module.size if isinstance(self.module, Classifier) else None

    def __call__(self, images: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            images: Values in [0, 1], shape (N, 3, H, W).

        Returns:
            Logits of shape (N, classes) in float64, or in float32 on MPS.

        Raises:
            InputError: The network does not return logits for at least two classes.
        """
        layout = torch.channels_last if self.is_optimized else torch.contiguous_format
        inputs = images.clone(memory_format=layout)
        graph, rules = self._get_graph(inputs), self.backward_rules
        with self._create_autocast(), soften_relu_gradients(rules.relu_sharpness):
            # An unoptimized network may modify its input in place.
            logits = (graph or self.module)(inputs if self.is_optimized else inputs.clone())
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError(
                f"surrogate {self.name} must return logits of shape (N, classes), with at least"
                f" 2 classes; got {getattr(logits, 'shape', type(logits).__name__)}"
            )
        if graph is None and rules.branch_factor is not None:
            scale_branch_gradients(logits, rules.branch_factor)
        logits = logits.to(torch.float32 if self.device.type == "mps" else torch.float64, copy=True)
        if logits.requires_grad and inputs.requires_grad:
            loss_scale = HALF_PRECISION_LOSS_SCALE if self.use_half else 1.0
            _register_gradient_scaling(inputs, logits, loss_scale)
        return logits

    def add_backward_rules(self, **rules: float) -> "PreparedModel":
        """Return a variant of this model with the given fields of `BackwardRules` replaced."""
        backward_rules = replace(self.backward_rules, **rules)
        return replace(self, backward_rules=backward_rules, source=self.source or self)

    def load_on_device(self) -> "PreparedModel":
        """Return this model, or a temporary copy on `device` if it is offloaded."""
        if not self.is_offloaded:
            return self
        module = copy_module(self.module, lambda tensor: tensor.to(self.device, non_blocking=True))
        return replace(self, module=module, is_offloaded=False, source=self)

    def reduce_resolution(self, fraction: float, example_inputs: Tensor) -> "PreparedModel":
        """Return a variant of this model with a smaller input size, sharing its weights.

        Args:
            fraction: The new input size relative to `input_size`; rounded to a multiple of 32.
            example_inputs: Images of shape (N, 3, H, W), used to test each new size once.

        Returns:
            The variant, or this model if its input size is undeclared, small or fixed.
        """
        if self.input_size is None or self.input_size < _MIN_REDUCIBLE_INPUT_SIZE:
            return self
        module: Any = copy.copy(self.module)
        module.size = size = min(self.input_size, 32 * round(fraction * self.input_size / 32))
        reduced_model = replace(self, module=module, source=self.source or self)
        if size not in self.supported_sizes:
            self.supported_sizes[size] = _accepts_inputs(reduced_model, example_inputs[:1])
        return reduced_model if self.supported_sizes[size] else self

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, HALF_DTYPES.get(self.device.type), self.use_half)

    def _get_graph(self, inputs: Tensor) -> Callable[[Tensor], Any] | None:
        """Return the static graph for `inputs`, built on first use, or None to run eagerly."""
        if self.execution == "eager" or not inputs.requires_grad:
            return None
        key = (self.execution, self.backward_rules, self.input_size, inputs.shape[1:])
        if key not in self.graphs:
            with _cache_lock:  # only one thread may trace at a time
                self.graphs[key] = _build_graph(self, create_probe(inputs))
        return self.graphs[key]


_cache_lock = threading.Lock()
# For each surrogate and (device, dtype, use_half): its weight signature and its prepared copy.
_cache: WeakKeyDictionary[nn.Module, dict[object, tuple[object, PreparedModel]]] = (
    WeakKeyDictionary()
)


def prepare_model(model: nn.Module, example_inputs: Tensor, use_half: bool) -> PreparedModel:
    """Return the prepared copy of `model`, which is cached until the model's weights change.

    The copy is the first of these that matches the reference's logits and gradient: optimized in
    half precision, optimized in full precision, unoptimized. Each fallback is logged at INFO.

    Args:
        model: The surrogate. It is not modified.
        example_inputs: Images with the shape (N, 3, H, W), dtype and device of the attack's inputs.
        use_half: Whether to try half precision.

    Raises:
        InputError: `model` returns no logits or no gradient, or can be neither copied nor used
            as it is.
    """
    key = (example_inputs.device, example_inputs.dtype, use_half)
    signature = _compute_weight_signature(model)
    with _cache_lock:
        copies = _cache.setdefault(model, {})
        if key not in copies or copies[key][0] != signature:
            prepared_model = _build_fastest_copy(model, example_inputs, use_half)
            install_soft_relus(prepared_model.module)
            copies[key] = signature, _offload_if_needed(prepared_model)
        return copies[key][1]


def get_model_name(model: nn.Module) -> str:
    """Return the `name` attribute of `model`, or else its class name."""
    return str(getattr(model, "name", type(model).__name__))


def iter_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Iterate over the parameters and buffers of `model`."""
    return chain(model.parameters(), model.buffers())


def _compute_weight_signature(model: nn.Module) -> object:
    """Return a value that changes on training or loading weights, without reading all of them."""
    return [
        (0 if tensor.is_inference() else tensor._version, tensor.detach().flatten()[:4].tolist())
        for tensor in iter_tensors(model)
    ]


def _build_fastest_copy(model: nn.Module, example_inputs: Tensor, try_half: bool) -> PreparedModel:
    name, probe = get_model_name(model), create_probe(example_inputs)
    reference = PreparedModel(name, _build_reference_module(model, probe), probe.device)
    expected = compute_probe_outputs(reference, name, probe)
    reference = replace(reference, class_count=expected[0].shape[1])
    for use_half in (True, False) if try_half else (False,):
        with _log_failure(f"{name} is not optimized (half precision: {use_half})"):
            module = _build_optimized_module(model, probe, use_half)
            optimized = replace(reference, module=module, is_optimized=True, use_half=use_half)
            verify_outputs(compute_probe_outputs(optimized, name, probe), expected, use_half)
            return optimized
    return reference


def _build_graph(model: PreparedModel, probe: Tensor) -> Callable[[Tensor], Any] | None:
    """Return the static graph of `model`, or None if it cannot reproduce the eager pass."""
    name, is_compiled = model.name, model.execution == "compiled"
    level = logging.WARNING if is_compiled else logging.INFO
    with _log_failure(f"{name} is not {model.execution} and runs eagerly", level):
        with model._create_autocast():
            graph = trace_model(model.module, probe, model.backward_rules)
        if not is_compiled:
            fuse_operations(graph)
        eager = replace(model, execution="eager")
        traced = replace(eager, module=graph.module, backward_rules=BackwardRules())
        expected = compute_probe_outputs(eager, name, probe)
        verify_outputs(compute_probe_outputs(traced, name, probe), expected, model.use_half)
        return compile_graph(graph.module, name) if is_compiled else graph.module
    return None


def _build_optimized_module(model: nn.Module, probe: Tensor, use_half: bool) -> nn.Module:
    module = build_frozen_copy(model, probe)
    optimize_layers(module, probe, use_half)
    for layer in module.modules():
        if use_half and isinstance(layer, nn.Conv2d | nn.Linear | FrozenBatchNorm):
            # Autocast would convert frozen weights again in every pass.
            layer.to(HALF_DTYPES[probe.device.type])
    return module


def _build_reference_module(model: nn.Module, probe: Tensor) -> nn.Module:
    """Return an unoptimized copy of `model`: a shallow one if it cannot be deep-copied."""
    try:
        return build_frozen_copy(model, probe)
    except (TypeError, copy.Error) as error:  # for example, it holds a lock or an open file
        is_on_device = all(tensor.device == probe.device for tensor in iter_tensors(model))
        if is_on_device and not any(layer.training for layer in model.modules()):
            return copy_relu_ancestors(model)
        raise InputError(
            f"surrogate {get_model_name(model)} cannot be copied ({error});"
            f" move it to {probe.device} and put it in eval mode before the attack"
        ) from error


def _accepts_inputs(model: PreparedModel, inputs: Tensor) -> bool:
    message = f"{model.name} does not support input size {model.input_size}"
    with _log_failure(message), torch.no_grad():
        return model(inputs).shape[1] == model.class_count
    return False


@contextmanager
def _log_failure(message: str, level: int = logging.INFO) -> Iterator[None]:
    """Log and suppress the error of an optional optimization, unless it is out of memory."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        logger.log(level, "%s: %r", message, error)


def _offload_if_needed(model: PreparedModel) -> PreparedModel:
    """Move `model` to host memory if its device has too little free memory and it can be copied."""
    if not has_free_memory(model.device):
        is_cuda = model.device.type == "cuda"
        with _log_failure(f"{model.name} cannot be offloaded"):
            module = copy_module(
                model.module, lambda tensor: tensor.cpu().pin_memory() if is_cuda else tensor.cpu()
            )
            return replace(model, module=module, is_offloaded=True)
    return model


def _register_gradient_scaling(inputs: Tensor, logits: Tensor, loss_scale: float) -> None:
    """Scale each image's logit gradient to a maximum of `loss_scale`, and unscale it at `inputs`.

    A confident model's gradient would otherwise underflow, and the images would not change.
    """
    magnitude = logits.new_ones(())

    def scale_gradient(gradient: Tensor) -> Tensor:
        nonlocal magnitude
        magnitude = gradient.abs().amax(1, keepdim=True).clamp_min(torch.finfo(gradient.dtype).tiny)
        return gradient / magnitude * loss_scale

    def unscale_gradient(gradient: Tensor) -> Tensor:
        factor = magnitude.clamp_min(torch.finfo(gradient.dtype).tiny ** 0.5) / loss_scale
        return gradient * factor.to(gradient.dtype)[:, :, None, None]

    logits.register_hook(scale_gradient)  # type: ignore[no-untyped-call]
    inputs.register_hook(unscale_gradient)  # type: ignore[no-untyped-call]
