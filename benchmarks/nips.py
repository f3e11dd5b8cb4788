"""Rows of the NIPS 2017 development set: a directory with images.csv and images/."""

import csv

import numpy as np

from sea_eval.pipeline.data.images import read_image

IMAGE_SIZE = 224


def read_rows(directory, first_row, last_row):
    """Return the pixels and 0-based labels of an inclusive, 1-based range of rows."""
    with (directory / "images.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[first_row - 1 : last_row]
    paths = [directory / "images" / f"{row['ImageId']}.png" for row in rows]
    pixels = np.stack([read_image(path, IMAGE_SIZE, "stretch") for path in paths])
    return pixels, [int(row["TrueLabel"]) - 1 for row in rows]
