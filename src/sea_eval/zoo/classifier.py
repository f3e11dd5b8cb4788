"""A network combined with its preprocessing and class list."""

import hashlib
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sea_eval.zoo.classes import ClassList
from sea_eval.zoo.spec import Colour


class Classifier(nn.Module):
    """Maps images of shape (N, 3, H, W) in [0, 1] to logits of shape (N, classes).

    The weights are frozen and the module is in evaluation mode. `load_model` returns the same
    object to every caller: copy it before modifying it or moving it to another device.

    Args:
        name: The model's name in reports and error messages.
        network: Maps normalized images to logits or probabilities.
        classes: The classes, in output order.
        size: The height and width to which images are resized; None disables resizing.
        mean: The value subtracted from each channel.
        std: The value by which each channel is then divided.
        ends_in_softmax: Whether `network` returns probabilities, whose logarithm is then taken.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        network: nn.Module,
        classes: ClassList,
        size: int | None = None,
        mean: Colour = (0.0, 0.0, 0.0),
        std: Colour = (1.0, 1.0, 1.0),
        ends_in_softmax: bool = False,
    ) -> None:
        super().__init__()
        self.name = name
        self.network = network
        self.classes = classes
        self.size = size
        self.ends_in_softmax = ends_in_softmax
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, 3, 1, 1), persistent=False)
        self.eval()
        for parameter in self.parameters():
            parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        if self.size is not None:
            images = resize_images(images, (self.size, self.size))
        logits = extract_logits(self.network((images - self.mean) / self.std))
        if self.ends_in_softmax:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        # Only a background class, which comes first, makes a head wider than its class list.
        return logits[:, -len(self.classes) :]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights' values that is independent of their names and order."""
        digests = [
            hashlib.sha256(part.cpu().float().contiguous().numpy().data).digest()
            for name, tensor in self.network.state_dict().items()
            if isinstance(tensor, Tensor) and tensor.is_floating_point()
            # timm stores queries, keys and values in one tensor, and transformers in three.
            for part in (tensor.chunk(3) if ".qkv." in name else [tensor])
        ]
        return hashlib.sha256(b"".join(sorted(digests)) or self.name.encode()).hexdigest()


def extract_logits(output: object) -> Tensor:
    """Unwrap the logits from a transformers output or from a tuple with auxiliary outputs."""
    logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise TypeError(f"the network returned a {type(logits).__name__}, not a tensor of logits")
    return logits


def resize_images(images: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize (N, C, H, W) images to `shape`: bilinear, differentiable, antialiased like Pillow."""
    height, width = images.shape[-2:]
    if (height, width) == shape:
        return images
    is_downscaling = height > shape[0] or width > shape[1]
    # MPS may lack the antialiased backward pass.
    antialias = is_downscaling and not (images.is_mps and images.requires_grad)
    return F.interpolate(images, shape, mode="bilinear", antialias=antialias)
