"""The default attack's success in half precision and in float32, on the same real photos."""

import copy
import math

import numpy as np
import torch
from PIL import Image

from sea_eval import Attack, load_model
from sea_eval.attackers.recipes import resolve

# Each is the target in turn, with the other two as surrogates.
MODEL_NAMES = [
    "timm:resnet18.a1_in1k",
    "timm:efficientnet_b0.ra_in1k",
    "timm:mobilenetv3_small_100.lamb_in1k",
]
EPSILON = 4  # small enough that success is far from 100%


def compare_precisions(options):
    """Print label change rates, and their paired difference with a 95% interval over images."""
    paths = sorted(options.photos.iterdir())[: options.images]
    pixels = [np.array(Image.open(path).convert("RGB").resize((224, 224))) for path in paths]
    images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
    for recipe in ("strong", "paper"):
        half, full = (
            measure_changes(images, recipe, precision, options) for precision in ("auto", "float32")
        )
        differences = 100 * (half - full).mean(0)
        half_width = 1.96 * differences.std() / math.sqrt(len(differences))
        print(
            f"{recipe}, ε = {EPSILON}, {len(images)} photos × {len(MODEL_NAMES)} targets:"
            f" half precision {half.mean():.1%}, float32 {full.mean():.1%},"
            f" difference {differences.mean():+.1f} ± {half_width:.1f} points"
        )


def measure_changes(images, recipe, precision, options):
    """Return whether each target's label changed, as 0 or 1 with shape (targets, images)."""
    overrides = {"epsilon": EPSILON, "precision": precision}
    settings = resolve(recipe, overrides | ({"steps": options.steps} if options.steps else {}))
    models, changes = list(map(load_model, MODEL_NAMES)), []
    for model in models:
        pool = [surrogate for surrogate in models if surrogate is not model]
        target = copy.deepcopy(model).to(options.device)
        labels = predict_classes(target, images, options.device)
        attacked = Attack(pool, settings, device=options.device)(images, labels)
        changes.append(predict_classes(target, attacked, options.device) != labels)
    return torch.stack(changes).float()


@torch.no_grad()
def predict_classes(model, images, device):
    return torch.cat([model(batch.to(device) / 255).argmax(1).cpu() for batch in images.split(50)])
