import re

import pytest
import torch
from torch import nn

from sea_eval.attackers.attack import Attack
from sea_eval.errors import InputError
from sea_eval.zoo.classes import ClassList
from sea_eval.zoo.classifier import Classifier
from tests.attackers.helpers import CLASS_COUNT, POOL, build_attack, create_batch
from tests.helpers import tiny

IMAGES, LABELS = create_batch()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((IMAGES / 255 - 0.45) / 0.22,), "unnormalized"),
        ((IMAGES.float(),), "must be in [0, 1]"),
        ((IMAGES * torch.nan,), "must be in [0, 1]"),
        ((IMAGES.long(),), "not torch.int64"),
        ((IMAGES.numpy(),), "must be a tensor"),
        ((IMAGES[0],), "shape (N, 3, H, W)"),
        ((IMAGES.permute(0, 2, 3, 1),), "shape (N, 3, H, W)"),
        ((IMAGES, [0, 1, CLASS_COUNT]), "labels must be class indices from 0 to 4"),
        ((IMAGES, [0, 1, -2]), "labels must be class indices from 0 to 4"),
        ((IMAGES, LABELS[:2]), "labels must be an integer or integers of shape (3,)"),
        ((IMAGES, LABELS.float()), "labels must be an integer or integers of shape (3,)"),
        ((IMAGES, LABELS, LABELS), "set targeted = true"),
    ],
)
def test_attack_rejects_invalid_tensors(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_attack()(*arguments)


def test_attack_rejects_invalid_surrogates_and_batch_size():
    with pytest.raises(InputError, match="at least one"):
        Attack([])
    with pytest.raises(InputError, match="wrap a single model in a list"):
        Attack(POOL[0])
    with pytest.raises(InputError, match="must be torch modules, not str"):
        Attack(["timm:resnet18.a1_in1k"])
    with pytest.raises(InputError, match="batch_size must be at least 1"):
        Attack(POOL, batch_size=0)
    with pytest.raises(InputError, match="must return logits"):
        build_attack([nn.Conv2d(3, 3, 1)])(IMAGES)
    with pytest.raises(InputError, match="different classes"):
        build_attack([tiny.Tiny(0, classes=3), tiny.Tiny(1, classes=4)])(IMAGES)


def test_attack_rejects_class_lists_in_different_order():
    rgb, bgr = ClassList(("red", "green", "blue")), ClassList(("blue", "green", "red"))
    with pytest.raises(InputError, match="first and second have different classes"):
        Attack([Classifier("first", tiny.a(), rgb), Classifier("second", tiny.b(), bgr)])
