import sys
from types import SimpleNamespace

import pytest
import torch

from sea_eval.attackers.runtime import devices
from sea_eval.zoo.devices import choose_device

CPU = torch.device("cpu")


def test_memory_queries_use_device_index(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    first, second = choose_device("cuda:0"), choose_device(torch.device("cuda", 1))
    free_bytes = {first: 1 << 30, second: 7 << 30}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes[device], 8 << 30))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", free_bytes.get)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    assert (first.index, second.index) == (0, 1)
    assert (devices.has_free_memory(first), devices.has_free_memory(second)) == (False, True)
    assert devices.get_peak_memory_mb(second) == 7168


@pytest.mark.parametrize(
    ("weight_count", "use_half", "expected"),
    [(20e6, True, [16, 8, 4, 4]), (20e6, False, [8, 4, 4, 4]), (80e6, True, [4] * 4)],
)
def test_cpu_batch_size_grows_only_for_few_small_models(
    monkeypatch, weight_count, use_half, expected
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    batch_sizes = [
        devices.choose_batch_size(CPU, 224, per_step, weight_count, use_half)
        for per_step in (1, 2, 3, 20)
    ]
    assert batch_sizes == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_peak_memory_tracks_allocation_and_resets():
    devices.reset_peak_memory(CPU)
    baseline_mb = devices.get_peak_memory_mb(CPU)
    torch.ones(200 << 20, dtype=torch.uint8)
    assert 150 < devices.get_peak_memory_mb(CPU) - baseline_mb < 300
    devices.reset_peak_memory(CPU)
    assert devices.get_peak_memory_mb(CPU) - baseline_mb < 100


def test_is_out_of_memory_recognizes_cpu_allocation_failure():
    with pytest.raises(RuntimeError) as error_info:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert devices.is_out_of_memory(error_info.value)
    assert not devices.is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.parametrize(
    ("gigabytes", "input_size", "per_step", "weight_count", "expected"),
    [
        (80, 224, 1, 20e6, 256),
        (80, 224, 4, 140e6, 128),
        (8, 224, 1, 20e6, 64),
        (8, 448, 1, 20e6, 16),
        (2, 1024, 4, 140e6, 1),
    ],
)
def test_cuda_batch_size_follows_device_memory(
    monkeypatch, gigabytes, input_size, per_step, weight_count, expected
):
    properties = SimpleNamespace(total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    device = torch.device("cuda", 0)
    assert devices.choose_batch_size(device, input_size, per_step, weight_count, True) == expected
