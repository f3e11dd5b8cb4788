import pytest
import torch

from sea_eval.errors import InputError
from sea_eval.zoo.devices import choose_device


def simulate_devices(monkeypatch, gpu_count, has_mps=False):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpu_count - 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)


@pytest.mark.parametrize(
    ("gpu_count", "has_mps", "expected"),
    [(2, True, "cuda:1"), (0, True, "mps:0"), (0, False, "cpu")],
)
def test_choose_device_auto_prefers_cuda_then_mps(monkeypatch, gpu_count, has_mps, expected):
    simulate_devices(monkeypatch, gpu_count, has_mps)
    assert choose_device("auto") == torch.device(expected)


@pytest.mark.parametrize("name", ["cuda:2", "mps", "gpu", "cuda:", "cuda:-1", "meta"])
def test_choose_device_rejects_invalid_or_unavailable_device(monkeypatch, name):
    simulate_devices(monkeypatch, gpu_count=2)
    with pytest.raises(InputError, match=f"device '{name}'"):
        choose_device(name)
