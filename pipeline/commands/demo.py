"""`sea-eval demo`: an audit that needs no keys, input files or GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from skimage import data

from sea_eval.pipeline.config.audit import Audit
from sea_eval.pipeline.config.loader import load_audit

# Copyright-free photographs that are bundled with scikit-image.
IMAGE_NAMES = ("astronaut", "camera", "cat", "coffee", "coins", "rocket")


@contextmanager
def create_demo_audit() -> Iterator[Audit]:
    """Yield the demo audit, whose images exist in a temporary directory until exit."""
    with TemporaryDirectory() as image_directory:
        for name in IMAGE_NAMES:
            Image.fromarray(getattr(data, name)()).save(Path(image_directory, f"{name}.bmp"))
        yield load_audit(
            {
                "name": "demo",
                "note": f"{len(IMAGE_NAMES)} images only illustrate the method: a significant"
                " difference between SEA and Ens, the fixed ensemble of the same cost, requires"
                " about 100.",
                "data": {"images": image_directory},
                "attacks": [
                    {"name": "sea", "recipe": "paper"},
                    {"name": "ens", "recipe": "paper", "selection": "fixed"},
                ],
                "targets": [
                    {"name": "resnet50", "kind": "local", "model": "timm:resnet50.a1_in1k"},
                    {"name": "vit", "kind": "local", "model": "hf:google/vit-base-patch16-224"},
                ],
            }
        )
