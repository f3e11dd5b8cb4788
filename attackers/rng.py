"""Per-image random numbers that do not depend on the rest of the batch."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

# Device types on which a counter-based generator samples the whole batch's noise at once. One
# `torch.Generator` per image would need one kernel launch per image.
COUNTER_BASED_DEVICE_TYPES = ("cuda",)

# SplitMix64's constants, as signed 64-bit integers.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def compute_image_key(uint8_image: Tensor) -> int:
    """Hash the shape and pixels of one uint8 image, shape (3, H, W), to an integer."""
    pixel_digest = hashlib.sha256(uint8_image.cpu().numpy().tobytes()).digest()
    return derive_seed(tuple(uint8_image.shape), pixel_digest)


def derive_seed(*key: object) -> int:
    """Hash the `repr` of `key` to a 63-bit seed."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) >> 1


class PerImageRng:
    """The random numbers of one step, available to hooks as `run.draws`.

    Each image's numbers are seeded by the attack seed, the image key, the step, the stream name
    and the number of calls on that stream in this step. A stream name is any string that
    identifies the consumer; changing it changes the numbers.

    Args:
        seed: The attack seed.
        image_keys: The result of `compute_image_key` for each of the batch's N images.
        step: The step index.
    """

    def __init__(self, seed: int, image_keys: Sequence[int], step: int) -> None:
        self._seed_prefixes = [(seed, image_key, step) for image_key in image_keys]
        self._call_counts: Counter[str] = Counter()

    @property
    def call_count(self) -> int:
        """The number of sampling calls so far in this step, over all streams."""
        return self._call_counts.total()

    def numbers(self, stream_name: str, count: int) -> list[list[float]]:
        """Sample `count` Python floats per image, uniform in [0, 1), as N lists."""
        seeds = self._derive_next_seeds(stream_name)
        return [np.random.default_rng(seed).random(count).tolist() for seed in seeds]

    def uniform(self, stream_name: str, like: Tensor) -> Tensor:
        """Sample uniform noise in [-1, 1) with the shape (N, ...), dtype and device of `like`."""
        return self._sample_noise(stream_name, like, is_normal=False)

    def normal(self, stream_name: str, like: Tensor) -> Tensor:
        """Sample standard normal noise with the shape (N, ...), dtype and device of `like`."""
        return self._sample_noise(stream_name, like, is_normal=True)

    def _sample_noise(self, stream_name: str, like: Tensor, is_normal: bool) -> Tensor:
        seeds = list(self._derive_next_seeds(stream_name))
        if like.device.type in COUNTER_BASED_DEVICE_TYPES:
            noise = _hash_to_uniform(seeds, like)
            return (noise.erfinv_().mul_(2**0.5) if is_normal else noise).to(like.dtype)
        noise = torch.empty(like.shape, dtype=torch.float32, device=like.device)
        for row, seed in zip(noise, seeds, strict=True):
            generator = torch.Generator(like.device).manual_seed(seed)
            if is_normal:
                row.normal_(generator=generator)
            else:
                row.uniform_(-1, 1, generator=generator)
        return noise.to(like.dtype)

    def _derive_next_seeds(self, stream_name: str) -> Iterator[int]:
        """Advance the stream, and return one seed per image."""
        self._call_counts[stream_name] += 1
        return (
            derive_seed(*prefix, stream_name, self._call_counts[stream_name])
            for prefix in self._seed_prefixes
        )


def _hash_to_uniform(seeds: list[int], like: Tensor) -> Tensor:
    """Return SplitMix64's sequence for each seed, as float32 in (-1, 1) shaped like `like`."""
    state = torch.arange(1, like[0].numel() + 1, device=like.device) * _SPLITMIX_INCREMENT
    state = state + torch.tensor(seeds).to(like.device, non_blocking=True)[:, None]
    for shift, multiplier in _SPLITMIX_ROUNDS:
        state ^= (state >> shift).bitwise_and_((1 << 64 - shift) - 1)  # a logical shift
        state *= multiplier
    # The top 24 bits, which SplitMix64's last round would not change.
    return (state >> 40).add(0.5).mul_(2**-23).view(like.shape)
