"""Selection of the device on which models run."""

import torch

from sea_eval.errors import InputError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve a device name. "auto" selects CUDA, then MPS, then the CPU.

    Returns:
        The device. An accelerator always has an index.

    Raises:
        InputError: The name is invalid, or this machine has no such device.
    """
    device_counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(device_type for device_type, count in device_counts.items() if count)
    device_type, colon, index_text = str(name).partition(":")
    if device_type not in device_counts or (colon and not index_text.isdecimal()):
        raise InputError(f"device {str(name)!r} is not one of auto, cpu, cuda, cuda:N and mps")
    if int(index_text or 0) >= device_counts[device_type]:
        gpus = (f"cuda:{index}" for index in range(device_counts["cuda"]))
        choices = ", ".join([*gpus, *["mps"] * device_counts["mps"], "cpu"])
        raise InputError(f"device {str(name)!r} is not on this machine; choose from {choices}")
    if device_type == "cpu":
        return torch.device(device_type)
    # The index makes the result compare equal to the device of a tensor that is moved there.
    default_index = torch.cuda.current_device() if device_type == "cuda" and not index_text else 0
    return torch.device(device_type, int(index_text or default_index))
