"""The models, images and attacks that the stages share."""

import gc
import time
from dataclasses import dataclass
from functools import cache

import timm
import torch
from torch.nn import functional as F

from sea_eval import POOLS, Attack
from sea_eval.attackers.recipes import resolve
from sea_eval.zoo.classes import ClassList
from sea_eval.zoo.classifier import Classifier

CLASSES = ClassList([str(index) for index in range(1000)])


def list_architectures(pool_name):
    return [name.removeprefix("timm:").partition(".")[0] for name in POOLS[pool_name]]


@dataclass(frozen=True)
class Workload:
    title: str
    architectures: list[str]
    image_size: int
    recipe: str
    overrides: dict

    def get_architectures(self, options):
        return options.architectures or self.architectures

    def create_pool(self, options):
        return [create_model(name, options.device) for name in self.get_architectures(options)]

    def resolve_settings(self, options):
        overrides = self.overrides | {"compile": options.compile}
        if options.steps:
            overrides["steps"] = options.steps
        if "per_step" in overrides:
            overrides["per_step"] = min(overrides["per_step"], len(self.get_architectures(options)))
        return resolve(self.recipe, overrides)

    def create_attack(self, options, batch_size=None):
        pool, settings = self.create_pool(options), self.resolve_settings(options)
        return Attack(pool, settings, device=options.device, batch_size=batch_size)


# timm lacks FBResNet-152 and NASNet-A-Mobile; the last two architectures have about their cost.
# With "shuffle" every implementation uses each model equally often.
PAPER = Workload(
    "SEA(20,4), MI",
    [*list_architectures("paper18"), "resnet152", "mobilenetv2_140"],
    299,
    "paper",
    {"per_step": 4, "selection": "shuffle"},
)
DEFAULT = Workload("the default attack", list_architectures("small"), 224, "strong", {})


def create_images(count, size):
    """Return uint8 images (count, 3, size, size) with detail at every scale, and random labels."""
    images = torch.full((count, 3, size, size), 0.5)
    for grid_size, amplitude in ((4, 0.15), (16, 0.08), (64, 0.04), (size, 0.015)):
        noise = amplitude * torch.randn(count, 3, grid_size, grid_size)
        images += F.interpolate(noise, size, mode="bilinear")
    return images.mul_(255).clamp_(0, 255).byte(), torch.randint(len(CLASSES), (count,))


def create_model(architecture, device):
    """Return an untrained classifier on the host, whose features have a trained one's scale."""
    with device:
        network = timm.create_model(architecture)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            # Residual branches start at zero, which would hide their rounding.
            module.weight.data.clamp_(min=0.1)
            # With zero bias a deep untrained network is chaotic, and fails the float16 check.
            module.bias.data.copy_(module.weight.data)
    with torch.no_grad():
        network.train()(_create_calibration_batch().to(device))
    return Classifier(architecture, network, CLASSES, 224).cpu()


@cache
def _create_calibration_batch():
    return torch.cat([create_images(2, 224)[0] / 255, torch.rand(2, 3, 224, 224)])


def time_call(function, device):
    """Return the seconds that `function` takes, with the work that it queues on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()
