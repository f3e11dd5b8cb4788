"""TensorFlow's ImageNet networks, loaded from the `.npy` conversions of tf_to_pytorch_model."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sea_eval.errors import InputError
from sea_eval.zoo.weights import StateDict, load_state_strictly, rename_by_position

OUTPUT_COUNT = 1001  # the background class comes first

_CONVOLUTION_KEYS = {"weights": "weight", "bias": "bias"}
_BATCH_NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def create_inception_v3() -> nn.Module:
    """Create timm's Inception-v3 with average pools that exclude padding, as TensorFlow's do."""
    network = timm.create_model("inception_v3", num_classes=OUTPUT_COUNT)
    for block in network.children():
        if hasattr(block, "branch_pool"):
            block.branch_pool = nn.Sequential(_ExcludePadding(), block.get_submodule("branch_pool"))
    return network


def load_inception_v3(path: Path) -> nn.Module:
    layers = _read_layers(path)
    # TensorFlow's names sort in the order of timm's layers, except for the head.
    state: StateDict = {}
    for name in sorted(layers, key=lambda name: ("/Logits/" in name, name)):
        if name.endswith("/Conv2D") and "/AuxLogits/" not in name:
            batch_norm_name = name.removesuffix("Conv2D") + "BatchNorm/FusedBatchNorm"
            state |= _convert_arrays(name, layers[name]) | _convert_arrays(
                batch_norm_name, layers.get(batch_norm_name, {})
            )
    state = {
        name: value.squeeze() if "/Logits/" in name else value for name, value in state.items()
    }
    network = create_inception_v3()
    load_state_strictly(network, rename_by_position(network, state, path), path)
    return network


def create_resnet_v2_152() -> nn.Module:
    """Create TF-Slim's pre-activation ResNet, which unlike timm's strides at the end of a block."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, stride=2, padding=3), pool1=nn.MaxPool2d(3, 2, ceil_mode=True)
    )
    channels = 64
    for block, (width, unit_count) in enumerate([(64, 3), (128, 8), (256, 36), (512, 3)], 1):
        layers[f"block{block}"] = stage = nn.Sequential()
        for unit in range(1, unit_count + 1):
            stride = 2 if unit == unit_count and block < 4 else 1
            stage.add_module(f"unit_{unit}", _Bottleneck(channels, width, stride))
            channels = 4 * width
    layers.update(
        postnorm=nn.BatchNorm2d(channels),
        relu=nn.ReLU(),
        pool5=nn.AdaptiveAvgPool2d(1),
        logits=nn.Conv2d(channels, OUTPUT_COUNT, 1),
        squeeze=nn.Flatten(),
    )
    return nn.Sequential(layers)


def load_resnet_v2_152(path: Path) -> nn.Module:
    state: StateDict = {}
    for name, arrays in _read_layers(path).items():
        # resnet_v2_152/block1/unit_1/bottleneck_v2/conv1/BatchNorm/FusedBatchNorm
        scope = [part for part in name.split("/")[1:-1] if part != "bottleneck_v2"]
        state |= _convert_arrays(".".join(scope).replace(".BatchNorm", "_norm"), arrays)
    network = create_resnet_v2_152()
    load_state_strictly(network, state, path)
    return network


class _ExcludePadding(nn.Module):
    """Rescales the output of a padded 3×3 average pool as if the padding had been excluded."""

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled / F.avg_pool2d(torch.ones_like(pooled[:1, :1]), 3, stride=1, padding=1)


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.preact = nn.BatchNorm2d(channels)
        self.shortcut = nn.Conv2d(channels, 4 * width, 1) if channels != 4 * width else None
        self.conv1 = nn.Conv2d(channels, width, 1, bias=False)
        self.conv1_norm = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.conv2_norm = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1)

    def forward(self, features: Tensor) -> Tensor:
        preactivation = F.relu(self.preact(features))
        if self.shortcut is None:
            shortcut = features[:, :, :: self.stride, :: self.stride]
        else:
            shortcut = self.shortcut(preactivation)
        branch = F.relu(self.conv1_norm(self.conv1(preactivation)))
        branch = F.relu(self.conv2_norm(self.conv2(branch)))
        return shortcut + self.conv3(branch)  # type: ignore[no-any-return]


def _convert_arrays(layer: str, arrays: dict[str, Any]) -> StateDict:
    """Convert a convolution's or batch normalization's arrays to PyTorch's names and order."""
    names = _CONVOLUTION_KEYS
    if "mean" in arrays:
        names, arrays = _BATCH_NORM_KEYS, {"scale": np.ones_like(arrays["mean"]), **arrays}
    return {f"{layer}.{names[key]}": torch.tensor(arrays[key]) for key in names if key in arrays}


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles NumPy arrays, and rejects every other global so that no code can run."""

    _ALLOWED_GLOBALS = frozenset(
        {
            "numpy.ndarray",
            "numpy.dtype",
            "numpy._core.multiarray._reconstruct",
            "numpy._core.multiarray.scalar",
            "collections.OrderedDict",
            "_codecs.encode",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # the module's name in NumPy 1
        if f"{module}.{name}" not in self._ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the file contains pickled code ({module}.{name})")
        return super().find_class(module, name)


def _read_layers(path: Path) -> dict[str, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            return dict(_ArrayUnpickler(file, encoding="latin1").load().item())
    except (pickle.UnpicklingError, ValueError, EOFError, TypeError) as error:
        raise InputError(f"{path} is not a converted TensorFlow model: {error}") from error
