"""Compares two forms of a surrogate by their logits and gradient on a probe image."""

from collections.abc import Callable

import torch
from torch import Tensor

from sea_eval.attackers.runtime.devices import HALF_DTYPES
from sea_eval.errors import InputError

# Maximum relative errors of an optimized copy: (logits, gradient). The gradient's is larger,
# because rounding flips a few ReLUs.
_FULL_PRECISION_TOLERANCES = (1e-3, 0.05)
_HALF_PRECISION_TOLERANCES = {torch.float16: (0.05, 0.35), torch.bfloat16: (0.1, 0.5)}


def create_probe(example_inputs: Tensor) -> Tensor:
    """Return one fixed noise image with the size, dtype and device of `example_inputs`."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand((1, *example_inputs.shape[1:]), generator=generator).to(example_inputs)


def compute_probe_outputs(
    model: Callable[[Tensor], Tensor], name: str, probe: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits for `probe`, and the gradient of the first logit minus the last."""
    probe = probe.detach().requires_grad_()
    logits = model(probe)
    margin = logits[0, 0] - logits[0, -1]
    gradient = torch.autograd.grad(margin, probe, allow_unused=True)[0] if margin.grad_fn else None
    if gradient is None:
        raise InputError(
            f"surrogate {name} has no gradient with respect to its input;"
            " use it as a target instead"
        )
    return logits.detach(), gradient


def verify_outputs(
    actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], use_half: bool
) -> None:
    """Raise `ValueError` if two results of `compute_probe_outputs` differ by more than rounding."""
    device_type = expected[0].device.type
    tolerances = (
        _HALF_PRECISION_TOLERANCES[HALF_DTYPES[device_type]]
        if use_half or device_type == "cuda"  # cuDNN's TF32 rounds like float16
        else _FULL_PRECISION_TOLERANCES
    )
    for output, reference, tolerance in zip(actual, expected, tolerances, strict=True):
        if not (output - reference).norm() <= tolerance * reference.norm():  # also true for NaN
            raise ValueError(
                f"logits or gradient differ from the reference by over {tolerance:.1%}"
            )
