"""Classifiers for the emulators' `answer` option."""

import numpy as np
from PIL import Image

from tests.helpers.emulators.server import COLOURS


def create_robust_classifier(directory):
    """Return a nearest-neighbour classifier that is robust to perturbations of 16 levels."""
    patterns = [np.asarray(Image.open(path)).astype(int) for path in sorted(directory.iterdir())]

    def classify_image(image, prompt):
        distances = [np.abs(pattern - np.asarray(image)).sum() for pattern in patterns]
        return COLOURS[int(np.argmin(distances)) % 3]

    return classify_image
