"""Valid and invalid model factories, as a user might write them."""

import timm
import torch
from torch import nn

from tests.helpers.tiny import Tiny


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def create_imagenet_classifier():
    return Tiny(0, 1000)


def create_with_background_class():
    return Tiny(0, 1001)


def create_with_softmax():
    return nn.Sequential(Tiny(0), nn.Softmax(1))


def create_with_auxiliary_head():
    return FunctionModule(lambda images: (images.mean((2, 3)), None))


def create_fine_tuned():
    network = timm.create_model("test_resnet")
    network.fc = nn.Linear(network.fc.in_features, 2)
    return network


def create_fixed_size():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3))


def create_single_output():
    return Tiny(0, 1)


def create_segmenter():
    return nn.Conv2d(3, 5, 1)


def create_non_module():
    return {}


def raise_error():
    raise RuntimeError("no licence file\nsecond line")


def create_corner_classifier():
    """Predicts the colour of the top left pixel."""
    return FunctionModule(lambda images: images[:, :, 0, 0] - 2)


def create_nan_for_red():
    return FunctionModule(lambda images: (0.9 - images[:, :, 0, 0].mul(torch.eye(3)[0])).log())


instance = Tiny(1)
not_callable = 3
