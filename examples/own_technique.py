"""A custom technique that randomly mirrors the surrogates' inputs.

Put this file next to an audit file, and reference the class there:

    techniques = ["di", {name = "python:own_technique:Mirror", probability = 0.3}]

Or run this file to attack a sample image with and without the technique.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sea_eval.attackers.options import Share
from sea_eval.attackers.run import Run
from sea_eval.attackers.techniques import Transform


@dataclass
class Mirror(Transform):
    """Flips each image horizontally with the given `probability`."""

    probability: Share = 0.5  # a field is a setting, validated against its annotation

    def transform(self, run: Run, points: Tensor) -> Tensor:
        # run.draws is seeded per image, so the result is independent of the batch.
        random_values = points.new_tensor(run.draws.numbers("mirror", 1)).view(-1, 1, 1, 1)
        return torch.where(random_values < self.probability, points.flip(3), points)


def main() -> None:
    from skimage import data

    from sea_eval import POOLS, Attack, AttackSettings, load_model

    surrogates = [load_model(name) for name in POOLS["small"]]
    target = load_model("timm:resnet50.a1_in1k")
    clean_image = torch.from_numpy(data.chelsea()).permute(2, 0, 1)[None] / 255
    images = {"clean": clean_image}
    for name, techniques in {"MI": [], "MI, mirrored": ["python:own_technique:Mirror"]}.items():
        images[name] = Attack(surrogates, AttackSettings(techniques=techniques))(clean_image)
    for name, image in images.items():
        print(f"{name}: the target predicts {target.classes.names[int(target(image).argmax())]}")


if __name__ == "__main__":
    main()
