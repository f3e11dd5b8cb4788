"""The high-level representation guided denoiser (Liao et al., 2018), as its authors released it."""

from collections import OrderedDict
from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sea_eval.zoo.architectures.tf_slim import OUTPUT_COUNT, create_inception_v3
from sea_eval.zoo.classes import load_imagenet_classes
from sea_eval.zoo.classifier import Classifier
from sea_eval.zoo.spec import IMAGENET_MEAN, IMAGENET_STD, INCEPTION_MEAN, INCEPTION_STD
from sea_eval.zoo.weights import (
    load_state_strictly,
    read_state_dict,
    rename_by_position,
    select_prefix,
    strip_wrapper_prefixes,
)

_WIDTHS = (64, 128, 256, 256, 256)
_BLOCK_COUNTS = (2, 3, 3, 3, 3)


class Denoiser(nn.Module):
    """A U-Net that predicts the residual to add to a normalized image."""

    def __init__(self, align_corners: bool) -> None:
        super().__init__()
        self.align_corners = align_corners
        input_widths = (3, *_WIDTHS)
        # The attribute names are the keys of the published checkpoints.
        self.fwd = nn.ModuleList(
            _create_stage(level, input_widths[level], stride=2 if level else 1)
            for level in range(5)
        )
        self.back = nn.ModuleList(
            _create_stage(level, _WIDTHS[level + 1] + _WIDTHS[level]) for level in range(4)
        )
        self.final = nn.Conv2d(_WIDTHS[0], 3, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = [images]
        for stage in self.fwd:
            feature_maps.append(stage(feature_maps[-1]))
        features = feature_maps.pop()
        for stage in reversed(self.back):
            skip = feature_maps.pop()
            features = F.interpolate(
                features, skip.shape[-2:], mode="bilinear", align_corners=self.align_corners
            )
            features = stage(torch.cat([features, skip], dim=1))
        return images + self.final(features)  # type: ignore[no-any-return]


class _LogitSum(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in self]).sum(0)


def load_hgd(*paths: Path, align_corners: bool = True) -> nn.Module:
    """Load four denoised classifiers whose logits are summed, from one file for each, in order."""
    members = [
        (timm.create_model("resnet152"), IMAGENET_MEAN, IMAGENET_STD),
        (
            timm.create_model("inception_resnet_v2", num_classes=OUTPUT_COUNT),
            INCEPTION_MEAN,
            INCEPTION_STD,
        ),
        (create_inception_v3(), INCEPTION_MEAN, INCEPTION_STD),
        (timm.create_model("resnext101_64x4d"), IMAGENET_MEAN, IMAGENET_STD),
    ]
    return _LogitSum(
        Classifier(
            path.name,
            _load_denoised_network(network, path, align_corners),
            load_imagenet_classes(),
            None,
            mean,
            std,
        )
        for path, (network, mean, std) in zip(paths, members, strict=True)
    )


load_unaligned_hgd = partial(load_hgd, align_corners=False)


def _load_denoised_network(network: nn.Module, path: Path, align_corners: bool) -> nn.Module:
    state = select_prefix("net.", strip_wrapper_prefixes(read_state_dict(path)))
    denoiser_state = select_prefix("denoise.", state)
    denoiser = Denoiser(align_corners)
    # Two of the files store their denoiser as element 0 of a module list.
    load_state_strictly(denoiser, select_prefix("0.", denoiser_state) or denoiser_state, path)
    classifier_state = {name: state[name] for name in state if not name.startswith("denoise.")}
    if not classifier_state.keys() <= network.state_dict().keys():
        classifier_state = rename_by_position(network, classifier_state, path)
    load_state_strictly(network, classifier_state, path)
    return nn.Sequential(denoiser, network)


def _create_stage(level: int, channels: int, stride: int = 1) -> nn.Sequential:
    width = _WIDTHS[level]
    remaining_blocks = (
        _create_conv_block(width, width, 1) for _ in range(_BLOCK_COUNTS[level] - 1)
    )
    return nn.Sequential(_create_conv_block(channels, width, stride), *remaining_blocks)


def _create_conv_block(channels: int, width: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=convolution, bn=nn.BatchNorm2d(width), relu=nn.ReLU()))
