"""Writes random weights in the layouts of published checkpoints, which tests cannot download.

Each `write_*` function returns a reference implementation that is independent of sea_eval. It
computes the logits of those weights for images in [0, 1] of the model's input size.
"""

import argparse
import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pretrainedmodels
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def normalize_imagenet(images):
    return (images - MEAN) / STD


def normalize_inception(images):
    return 2 * images - 1


def calibrate_batch_norm(network, size=64):
    """Randomise each batch normalization, at a scale at which deep activations do not vanish."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.2, 0.4)
            nn.init.uniform_(layer.bias, 0.1, 0.3)
    with torch.no_grad():
        network.train()(torch.randn(2, 3, size, size))
    return network.eval().requires_grad_(False)


def drop_batch_counters(state, prefix=""):
    return {prefix + name: tensor for name, tensor in state.items() if "num_batches" not in name}


def save_in_legacy_format(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, _use_new_zipfile_serialization=False)


def exclude_pool_padding(network):
    """Wrap timm's Inception-v3 so that it uses TensorFlow's average pools."""
    pool = partial(F.avg_pool2d, count_include_pad=False)
    functions = SimpleNamespace(avg_pool2d=pool, max_pool2d=F.max_pool2d)
    return mock.patch("timm.models.inception_v3.F", functions)(lambda images: network(images))


def write_fbresnet152(directory):
    network = calibrate_batch_norm(pretrainedmodels.fbresnet152(1000, pretrained=None), 224)
    save_in_legacy_format(
        drop_batch_counters(network.state_dict()), directory / "fbresnet152-2e20f6b4.pth"
    )
    return lambda images: network(normalize_imagenet(images))


def write_nasnetamobile(directory):
    network = calibrate_batch_norm(pretrainedmodels.nasnetamobile(1000, pretrained=None), 224)
    save_in_legacy_format(
        drop_batch_counters(network.state_dict()), directory / "nasnetamobile-7e03cead.pth"
    )
    return lambda images: network(normalize_inception(images))


def write_noise_trained_resnet50(directory):
    network = calibrate_batch_norm(torchvision.models.resnet50())
    state = drop_batch_counters(network.state_dict(), "1.module.")
    save_in_legacy_format(
        {"epoch": 90, "arch": "resnet50", "state_dict": state, "optimizer": {"state": {}}},
        directory / "imagenet/resnet50/noise_0.50/checkpoint.pth.tar",
    )
    return lambda images: network(normalize_imagenet(images))


def map_inception_names_to_slim():
    """Return TF-Slim's name for each of timm's convolutions."""
    stem = ["1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"]
    names = {f"Conv2d_{layer}": f"Conv2d_{layer}" for layer in stem}
    shared_branches = {"branch1x1": "0/0a_1x1", "branch_pool": "3/0b_1x1"}

    def map_branch(timm_name, number, layers, suffixes="12345"):
        pairs = zip(suffixes, layers.split(), strict=False)
        return {f"{timm_name}_{suffix}": f"{number}/{layer}" for suffix, layer in pairs}

    blocks = {
        "5b 5c 5d": shared_branches
        | map_branch("branch5x5", 1, "0a_1x1 0b_5x5")
        | map_branch("branch3x3dbl", 2, "0a_1x1 0b_3x3 0c_3x3"),
        "6a": {"branch3x3": "0/1a_1x1"} | map_branch("branch3x3dbl", 1, "0a_1x1 0b_3x3 1a_1x1"),
        "6b 6c 6d 6e": shared_branches
        | map_branch("branch7x7", 1, "0a_1x1 0b_1x7 0c_7x1")
        | map_branch("branch7x7dbl", 2, "0a_1x1 0b_7x1 0c_1x7 0d_7x1 0e_1x7"),
        "7a": map_branch("branch3x3", 0, "0a_1x1 1a_3x3")
        | map_branch("branch7x7x3", 1, "0a_1x1 0b_1x7 0c_7x1 1a_3x3"),
        "7b 7c": shared_branches
        | map_branch("branch3x3", 1, "0a_1x1 0b_1x3 0b_3x1", ["1", "2a", "2b"])
        | map_branch("branch3x3dbl", 2, "0a_1x1 0b_3x3 0c_1x3 0d_3x1", ["1", "2", "3a", "3b"]),
    }
    for group, layers in blocks.items():
        for block in group.split():
            for timm_name, slim_name in layers.items():
                slim_name = slim_name.replace("/", "/Conv2d_")
                names[f"Mixed_{block}.{timm_name}"] = f"Mixed_{block}/Branch_{slim_name}"
    names["Mixed_5c.branch5x5_1"] = "Mixed_5c/Branch_1/Conv2d_0b_1x1"
    names["Mixed_5c.branch5x5_2"] = "Mixed_5c/Branch_1/Conv_1_0c_5x5"
    return names


def write_ens3_adv_inc_v3(directory):
    network = calibrate_batch_norm(timm.create_model("inception_v3", num_classes=1001), 139)
    scope = "Ens3AdvInceptionV3"
    layers = {
        f"{scope}/AuxLogits/Conv2d_1b_1x1/Conv2D": {"weights": np.ones((128, 768, 1, 1), "f4")},
        f"{scope}/Logits/Conv2d_1c_1x1/Conv2D": {
            "bias": network.fc.bias.numpy(),
            "weights": network.fc.weight[..., None, None].numpy(),
        },
    }
    for timm_name, slim_name in map_inception_names_to_slim().items():
        unit = network.get_submodule(timm_name)
        unit.bn.running_var.add_(unit.bn.eps).div_(unit.bn.weight**2).sub_(unit.bn.eps)
        unit.bn.weight.fill_(1)  # these files have no scale
        layers[f"{scope}/{scope}/{slim_name}/Conv2D"] = {"weights": unit.conv.weight.numpy()}
        layers[f"{scope}/{scope}/{slim_name}/BatchNorm/FusedBatchNorm"] = {
            "mean": unit.bn.running_mean.numpy(),
            "var": unit.bn.running_var.numpy(),
            "bias": unit.bn.bias.numpy(),
        }
    np.save(directory / "tf2torch_ens3_adv_inc_v3.npy", layers)
    return lambda images: exclude_pool_padding(network)(normalize_inception(images))[:, 1:]


def write_resnet_v2_152(directory):
    """Follows TF-Slim's graph. A layer's random weights are created when it first runs."""
    layers = {}

    def get_or_create_layer(name, **tensors):
        arrays = {key: create().numpy() for key, create in tensors.items() if name not in layers}
        return {
            key: torch.from_numpy(array) for key, array in layers.setdefault(name, arrays).items()
        }

    def apply_conv(x, name, width, kernel=1, stride=1, bias=False):
        shape = (width, x.shape[1], kernel, kernel)
        layer = get_or_create_layer(
            f"resnet_v2_152/{name}/Conv2D",
            weights=lambda: torch.randn(shape) / (x.shape[1] * kernel**2) ** 0.5,
            **({"bias": lambda: torch.randn(width) / 10} if bias else {}),
        )
        return F.conv2d(F.pad(x, [kernel // 2] * 4), layer["weights"], layer.get("bias"), stride)

    def apply_norm_relu(x, name):
        layer = get_or_create_layer(
            f"resnet_v2_152/{name}/FusedBatchNorm",
            mean=lambda: x.mean((0, 2, 3)),
            var=lambda: x.var((0, 2, 3)),
            scale=lambda: 0.2 + torch.rand(x.shape[1]) / 5,
            bias=lambda: 0.1 + torch.rand(x.shape[1]) / 5,
        )
        return F.batch_norm(x, layer["mean"], layer["var"], layer["scale"], layer["bias"]).relu()

    def compute_output(images):
        x = apply_conv(normalize_inception(images), "conv1", 64, 7, 2, bias=True)
        x = F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2)
        for block, width, units, last_stride in [
            (1, 64, 3, 2),
            (2, 128, 8, 2),
            (3, 256, 36, 2),
            (4, 512, 3, 1),
        ]:
            for unit in range(1, units + 1):
                scope, stride = (
                    f"block{block}/unit_{unit}/bottleneck_v2",
                    last_stride if unit == units else 1,
                )
                y = apply_norm_relu(x, f"{scope}/preact")
                if unit == 1:
                    x = apply_conv(y, f"{scope}/shortcut", 4 * width, bias=True)
                y = apply_norm_relu(
                    apply_conv(y, f"{scope}/conv1", width), f"{scope}/conv1/BatchNorm"
                )
                y = apply_norm_relu(
                    apply_conv(y, f"{scope}/conv2", width, 3, stride), f"{scope}/conv2/BatchNorm"
                )
                x = F.max_pool2d(x, 1, stride) + apply_conv(
                    y, f"{scope}/conv3", 4 * width, bias=True
                )
        x = apply_norm_relu(x, "postnorm").mean((2, 3), keepdim=True)
        return apply_conv(x, "logits", 1001, bias=True)[:, 1:, 0, 0]

    compute_output(torch.rand(2, 3, 139, 139))
    np.save(directory / "tf2torch_resnet_v2_152.npy", layers)
    return compute_output


def create_denoiser():
    """Return the state dict of a guided denoiser, and its reference implementation."""
    encoder = [[3, 64, 64], [64, 128, 128, 128], [128, 256, 256, 256], [256] * 4, [256] * 4]
    decoder = [[192, 64, 64], [384, 128, 128, 128], [512, 256, 256, 256], [512, 256, 256, 256]]
    state = {"final.weight": torch.randn(3, 64, 1, 1) / 8}
    for path_name, stages in (("fwd", encoder), ("back", decoder)):
        for stage, widths in enumerate(stages):
            for unit, (input_width, width) in enumerate(itertools.pairwise(widths)):
                scope = f"{path_name}.{stage}.{unit}"
                state[f"{scope}.conv.weight"] = (
                    torch.randn(width, input_width, 3, 3) / (4.5 * input_width) ** 0.5
                )
                for key, minimum in (
                    ("weight", 1),
                    ("bias", 0),
                    ("running_mean", 0),
                    ("running_var", 1),
                ):
                    state[f"{scope}.bn.{key}"] = minimum + torch.rand(width) / 10

    def apply_stage(x, path_name, stage, units):
        for unit in range(units):
            scope = f"{path_name}.{stage}.{unit}"
            stride = 2 if path_name == "fwd" and stage and not unit else 1
            x = F.conv2d(x, state[f"{scope}.conv.weight"], stride=stride, padding=1)
            keys = ("running_mean", "running_var", "weight", "bias")
            x = F.batch_norm(x, *(state[f"{scope}.bn.{key}"] for key in keys)).relu()
        return x

    def compute_output(images, aligned=True):
        x, skips = images, []
        for stage, widths in enumerate(encoder):
            skips.append(x := apply_stage(x, "fwd", stage, len(widths) - 1))
        for stage in (3, 2, 1, 0):
            x = F.interpolate(x, skips[stage].shape[2:], mode="bilinear", align_corners=aligned)
            x = apply_stage(torch.cat([x, skips[stage]], 1), "back", stage, len(decoder[stage]) - 1)
        return images + F.conv2d(x, state["final.weight"])

    return state, compute_output


def write_hgd(directory):
    members = []
    for stem, network, prefix, normalize in [
        ("res_015", torchvision.models.resnet152(), "denoise.0.", normalize_imagenet),
        (
            "inres_014",
            timm.create_model("inception_resnet_v2", num_classes=1001),
            "denoise.0.",
            normalize_inception,
        ),
        (
            "incepv3_012",
            timm.create_model("inception_v3", num_classes=1001),
            "denoise.",
            normalize_inception,
        ),
        ("rex_001", torchvision.models.resnext101_64x4d(), "denoise.", normalize_imagenet),
    ]:
        state = drop_batch_counters(calibrate_batch_norm(network, 139).state_dict())
        if prefix == "denoise.":  # these two files do not use timm's tensor names
            state = {
                f"features.{index}.{key.split('.')[-1]}": tensor
                for index, (key, tensor) in enumerate(state.items())
            }
        denoiser_state, denoise = create_denoiser()
        state = drop_batch_counters(state, "net.") | drop_batch_counters(
            denoiser_state, f"net.{prefix}"
        )
        training = {"epoch": 1, "save_dir": "results", "args": argparse.Namespace(lr=0.1)}
        content = state if stem == "rex_001" else training | {"state_dict": state}
        save_in_legacy_format(content, directory / f"denoise_{stem}.ckpt")
        members.append((exclude_pool_padding(network), denoise, normalize))
    return lambda images, aligned=True: sum(
        classify(denoise(normalize(images), aligned))[:, -1000:]
        for classify, denoise, normalize in members
    )
