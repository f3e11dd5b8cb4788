"""Tiny seeded models, and images that they can classify, for tests that need no real weights.

An image's class is its dominant colour. Each model measures that colour and adds a random
convolutional term, so that the models agree on clean images and still differ in their gradients.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ["red", "green", "blue"]


class Tiny(nn.Module):
    def __init__(self, seed, classes=3):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.texture = nn.Sequential(
                nn.Conv2d(3, 8, 3, padding=1),
                nn.BatchNorm2d(8),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(8, classes, bias=False),
            )
            self.texture[1].running_mean.normal_(0, 0.1)
            self.texture[1].running_var.uniform_(0.5, 1.5)
        self.register_buffer("colour", 20 * torch.eye(3, classes))

    def forward(self, images):
        return images.mean((2, 3)) @ self.colour + 0.3 * self.texture(images)


a, b, c, d, target = (partial(Tiny, seed) for seed in range(5))


def write_images(directory: Path, count: int, size: int = 32, margin: int = 12) -> dict[str, int]:
    """Write noisy images whose class channel is `margin` levels higher; return each one's class."""
    directory.mkdir(parents=True, exist_ok=True)
    labels = {}
    for index in range(count):
        pixels = np.random.default_rng(index).integers(80, 160, (size, size, 3), dtype=np.uint8)
        pixels[..., index % 3] += margin
        name = f"picture{index:04}.png"
        Image.fromarray(pixels).save(directory / name)
        labels[name] = index % 3
    return labels
