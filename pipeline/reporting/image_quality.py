"""Measure the distortion of adversarial images by PSNR and SSIM.

`skimage.metrics` is imported where it is used, so that commands that write no report start faster.
"""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from PIL import Image

from sea_eval.concurrency import map_in_threads
from sea_eval.files import hash_file
from sea_eval.pipeline.config.arm_names import CLEAN
from sea_eval.pipeline.storage.run_directory import StoredRun

MAX_SAMPLED_IMAGES = 32


@dataclass(frozen=True)
class ImageQuality:
    """The mean PSNR, in dB, and the mean SSIM of `image_count` images."""

    image_count: int
    psnr: float
    ssim: float


def measure_image_quality(run: StoredRun, arm: str) -> ImageQuality | None:
    """Measure a sample of the images that attack `arm` perturbed. Returns None if none is valid."""

    def measure_image(row: tuple[int, str]) -> tuple[float, float] | None:
        pair = load_image_pair(run, *row, arm)
        return (compute_psnr(*pair), compute_ssim(*pair)) if pair else None

    sample = run.database.sample_changed_images(arm, MAX_SAMPLED_IMAGES)
    values = [value for value in map_in_threads(measure_image, sample) if value]
    return ImageQuality(len(values), *map(fmean, zip(*values, strict=True))) if values else None


def load_image_pair(
    run: StoredRun, image_id: int, file_name: str, arm: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """Load an image's clean variant and its variant in `arm`.

    Returns:
        Two uint8 arrays of shape (H, W, 3), or None if either file differs from the one that was
        sent to the targets.
    """
    variants = run.database.get_variants(range(image_id, image_id + 1))
    paths = {name: run.get_image_path(name, file_name) for name in (CLEAN, arm)}
    if any(hash_file(path) != variants[image_id, name].sha256 for name, path in paths.items()):
        return None
    return np.asarray(Image.open(paths[CLEAN])), np.asarray(Image.open(paths[arm]))


def compute_psnr(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Compute the peak signal-to-noise ratio, in dB, of two different uint8 images."""
    from skimage.metrics import peak_signal_noise_ratio

    return float(peak_signal_noise_ratio(clean, perturbed, data_range=255))


def compute_ssim(clean: np.ndarray, perturbed: np.ndarray) -> float:
    """Compute the mean structural similarity of two uint8 images of shape (H, W, 3)."""
    from skimage.metrics import structural_similarity

    images = clean.astype(np.float32), perturbed.astype(np.float32)
    return float(structural_similarity(*images, data_range=255, channel_axis=2))
