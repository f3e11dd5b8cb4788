"""Device capabilities, default batch sizes and memory measurement."""

import ctypes
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

HALF_DTYPES = {"cuda": torch.float16, "cpu": torch.bfloat16}
# Device types that run surrogates as fused static graphs. On a CPU the frozen layers are faster.
FUSION_DEVICE_TYPES = ("cuda",)

_MAX_SMALL_MODEL_WEIGHT_COUNT = 25_000_000
# Device memory per input pixel of one half-precision surrogate, keyed by `is_small_model`. It
# includes a margin for the weights and the local targets.
_CUDA_BYTES_PER_PIXEL = {True: 2400, False: 3000}
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # parameters of glibc's mallopt


def has_fast_half_precision(device: torch.device) -> bool:
    """Return whether `device` supports its half dtype natively. Emulation would be slower."""
    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def choose_batch_size(
    device: torch.device, input_size: int, per_step: int, weight_count: int, use_half: bool
) -> int:
    """Return the default batch size, from 1 to 256 on CUDA and from 1 to 64 elsewhere.

    Args:
        device: The device that the attack runs on.
        input_size: The largest input height or width of any surrogate, in pixels.
        per_step: The number of surrogates per step.
        weight_count: The number of weights in the largest surrogate.
        use_half: Whether all surrogates run in half precision.
    """
    is_small_model = weight_count < _MAX_SMALL_MODEL_WEIGHT_COUNT
    if device.type == "cuda":
        pixel_bytes = _CUDA_BYTES_PER_PIXEL[is_small_model] * (1 if use_half else 2)
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        capacity = int(total_bytes / (pixel_bytes * input_size**2 * per_step))
        return min(256, 1 << max(0, capacity.bit_length() - 1))  # a power of two
    # Larger batches are faster, but a host that runs out of memory kills the process.
    small_model_batch_size = (16 if use_half else 8) >> (per_step - 1) if is_small_model else 0
    cpu_batch_size = max(4, torch.get_num_threads(), small_model_batch_size)
    batch_size_at_224 = 16 if device.type == "mps" else cpu_batch_size
    return max(1, min(64, round(batch_size_at_224 * (224 / input_size) ** 2)))


def has_free_memory(device: torch.device) -> bool:
    """Return whether half of a CUDA device's memory, or 16 GiB, is free. True on other devices."""
    if device.type != "cuda":
        return True
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes + cached_bytes >= min(total_bytes / 2, 16 << 30)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an allocation failure on any device."""
    # Only CUDA's allocator has a dedicated exception type.
    match = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and match is not None
    )


@cache
def retain_freed_memory() -> None:
    """Configure glibc to reuse freed memory, which speeds up attacks on the CPU.

    By default every large tensor is a new mapping that is faulted in page by page. The setting
    affects the whole process, so `Attack` leaves the call to the application.
    """
    if glibc := _load_glibc():
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        glibc.mallopt(_M_TOP_PAD, 64 << 20)  # prevents unmapping other threads' empty heaps


def get_peak_memory_mb(device: torch.device) -> float:
    """Return the peak memory since `reset_peak_memory`, in MiB: the GPU's, or the process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**20
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text(encoding="utf-8")
        if match := re.search(r"VmHWM:\s*(\d+)", status):
            return int(match[1]) / 2**10
    if sys.platform == "win32":
        return 0.0  # not available from the standard library
    import resource

    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mb


def reset_peak_memory(device: torch.device) -> None:
    """Reset the peak memory counter on CUDA and Linux. Elsewhere it covers the whole process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif glibc := _load_glibc():
        glibc.malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5", encoding="ascii")


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
