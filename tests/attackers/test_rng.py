import pytest
import torch

from sea_eval.attackers import rng
from sea_eval.attackers.rng import PerImageRng, derive_seed


@pytest.fixture(autouse=True)
def counter_based_on_cpu(monkeypatch):
    monkeypatch.setattr(rng, "COUNTER_BASED_DEVICE_TYPES", ("cpu",))


def generate_splitmix64(state, count):
    for _ in range(count):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        value = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        yield value ^ value >> 31


def test_batched_noise_is_splitmix64_of_each_image_seed():
    noise = PerImageRng(3, [10, 11], 2).uniform("stream", torch.empty(2, 1, 2, 3))
    for row, image_key in zip(noise, (10, 11), strict=True):
        values = generate_splitmix64(derive_seed(3, image_key, 2, "stream", 1), 6)
        signed_top_bits = [(value >> 40) - (value >> 63 << 24) for value in values]
        assert row.flatten().tolist() == [(bits + 0.5) / 2**23 for bits in signed_top_bits]


def test_batched_normal_noise_has_standard_moments():
    noise = PerImageRng(0, [1, 2], 0).normal("stream", torch.empty(2, 3, 224, 224))
    moments = [float((noise**power).mean()) for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, 3], abs=0.05)
