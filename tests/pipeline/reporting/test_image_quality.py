import numpy as np
import pytest
from skimage import data
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from sea_eval.pipeline.reporting.image_quality import compute_psnr, compute_ssim


@pytest.mark.parametrize("epsilon", [1, 16, 128])
@pytest.mark.parametrize(("height", "width"), [(7, 7), (32, 50), (224, 224)])
def test_psnr_and_ssim_match_scikit_image(epsilon, height, width):
    clean = data.astronaut()[:height, :width]
    noise = np.random.default_rng(0).choice([-epsilon, epsilon], clean.shape)
    perturbed = np.clip(clean + noise, 0, 255).astype(np.uint8)
    expected_psnr = peak_signal_noise_ratio(clean, perturbed)
    expected_ssim = structural_similarity(clean, perturbed, channel_axis=2)
    assert compute_psnr(clean, perturbed) == pytest.approx(expected_psnr, abs=1e-4)
    assert compute_ssim(clean, perturbed) == pytest.approx(expected_ssim, abs=1e-4)
