"""Batch sizes and numerical precision of local targets."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

DEFAULT_BATCH_SIZE = 8
CUDA_BATCH_PIXELS = 128 * 224**2
MAX_CUDA_BATCH_SIZE = 512

# The TF32 flags are process-wide, and `sea-eval check` queries targets from several threads.
_tf32_lock = threading.RLock()


def choose_batch_size(device: torch.device, input_size: int) -> int:
    """Return the batch size on `device` for inputs of `input_size` by `input_size` pixels."""
    if device.type != "cuda":
        return DEFAULT_BATCH_SIZE
    return max(1, min(MAX_CUDA_BATCH_SIZE, CUDA_BATCH_PIXELS // input_size**2))


@contextmanager
def use_float32_inference(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and TF32, and restore the previous settings on exit.

    Only one thread at a time can be inside this context.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with _tf32_lock, torch.no_grad(), torch.autocast(device.type, enabled=False):
        # Reading `allow_tf32` raises if other code has set `fp32_precision`.
        previous = [backend.fp32_precision == "tf32" for backend in (cudnn.conv, matmul)]  # type: ignore[attr-defined]
        cudnn.allow_tf32 = matmul.allow_tf32 = False
        try:
            yield
        finally:
            cudnn.allow_tf32, matmul.allow_tf32 = previous
