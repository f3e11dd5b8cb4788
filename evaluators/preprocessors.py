"""Base classes of defences, and the defences that transform an image before the model."""

import hashlib
from abc import abstractmethod
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sea_eval.settings import Settings
from sea_eval.zoo.classifier import resize_images


class Defence(Settings):
    """One entry of a local target's `defences`. The fields are its configuration keys."""

    name: str


class RandomDefence(Defence):
    """A defence that uses seeded random numbers."""

    seed: int = 0

    def create_generator(self, image: Tensor) -> torch.Generator:
        """Seed a generator from `name`, `seed` and the content of `image`.

        The random numbers are therefore independent of batching and of resuming a run.
        """
        key = f"{self.name}:{self.seed}:".encode() + image.cpu().numpy().tobytes()
        return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:8]))


class Preprocessor(Defence):
    """Base class of defences that transform each image before the model receives it."""

    @abstractmethod
    def apply(self, image: Tensor) -> Tensor:
        """Transform one image.

        Args:
            image: A float32 CPU tensor of shape (3, height, width), with values in [0, 1].

        Returns:
            The transformed image, in the same format.
        """


class Jpeg(Preprocessor):
    """Compress the image as JPEG and decode it again."""

    quality: int = Field(75, ge=1, le=100)

    def apply(self, image: Tensor) -> Tensor:
        buffer = BytesIO()
        # With NumPy, because torch would start its own thread pool in every worker thread.
        uint8_image = (255 * image.numpy(force=True)).round().astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(uint8_image).save(buffer, "JPEG", quality=self.quality)
        return convert_to_tensor(Image.open(buffer))


class BitDepth(Preprocessor):
    """Quantise each colour channel to a lower bit depth."""

    bits: int = Field(3, ge=1, le=8)

    def apply(self, image: Tensor) -> Tensor:
        max_value = (1 << self.bits) - 1
        return torch.from_numpy((image.numpy(force=True) * max_value).round() / max_value)


class ResizePad(Preprocessor, RandomDefence):
    """Upscale the image by a random factor, and pad it with black at a random offset."""

    ratio: float = Field(331 / 299, gt=1, le=4)  # padded size divided by image size

    def apply(self, image: Tensor) -> Tensor:
        growth, y_offset, x_offset = torch.rand(3, generator=self.create_generator(image)).tolist()
        _, height, width = image.shape
        new_height, top, bottom = self._compute_padding(height, growth, y_offset)
        new_width, left, right = self._compute_padding(width, growth, x_offset)
        padded = F.pad(
            resize_images(image[None], (new_height, new_width)), (left, right, top, bottom)
        )
        return resize_images(padded, (height, width))[0]

    def _compute_padding(self, length: int, growth: float, offset: float) -> tuple[int, int, int]:
        """Return an axis's upscaled length, leading padding and trailing padding, in pixels.

        `growth` and `offset` are fractions of the available range, in [0, 1).
        """
        padded_length = round(length * self.ratio)
        new_length = length + int(growth * (padded_length - length))
        leading_padding = int(offset * (padded_length - new_length + 1))
        return new_length, leading_padding, padded_length - new_length - leading_padding


def convert_to_tensor(image: Image.Image) -> Tensor:
    """Convert an RGB image to a float32 tensor of shape (3, height, width) in [0, 1]."""
    return torch.from_numpy(np.asarray(image) / np.float32(255)).permute(2, 0, 1)
