"""The description of a model to load: hashable as a cache key, and picklable for workers."""

from dataclasses import dataclass
from pathlib import Path

Colour = tuple[float, float, float]  # red, green and blue, on the scale of 0 to 1

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
INCEPTION_MEAN = INCEPTION_STD = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class ModelSpec:
    """A model's name, with optional overrides of what its source declares.

    Attributes:
        name: `timm:<architecture>.<tag>`, `hf:<repository or directory>`,
            `python:<module>:<function>` or `folder:<checkpoint>`.
        weights: A PyTorch or safetensors file to load into the network.
        classes: The name of each output, in order.
        size: The height and width, in pixels, to which images are resized for the network.
        mean: The value subtracted from each channel of an image in [0, 1].
        std: The value by which each channel is then divided.
        folder: The directory that holds the files of a `folder:` checkpoint.
    """

    name: str
    weights: Path | None = None
    classes: tuple[str, ...] | None = None
    size: int | None = None
    mean: Colour | None = None
    std: Colour | None = None
    folder: Path | None = None

    @property
    def scheme(self) -> str:
        """The part of the name before the first colon."""
        return self.name.partition(":")[0]

    @property
    def location(self) -> str:
        """The name without its scheme."""
        return self.name.partition(":")[2]
