from io import BytesIO

import torch
from PIL import Image
from skimage import data
from torchvision.transforms.functional import to_tensor

from sea_eval.evaluators.preprocessors import BitDepth, Jpeg, ResizePad


def test_jpeg_matches_pillow_round_trip():
    image = Image.fromarray(data.chelsea())
    image.save(buffer := BytesIO(), "JPEG", quality=75)
    assert torch.equal(Jpeg(name="jpeg").apply(to_tensor(image)), to_tensor(Image.open(buffer)))


def test_bit_depth_rounds_to_nearest_quantisation_level():
    image = torch.arange(256).view(1, 16, 16) / 255
    quantised = BitDepth(name="bit-depth").apply(image)
    torch.testing.assert_close(quantised.unique(), torch.arange(8) / 7)
    assert (quantised - image).abs().max() <= 1 / 14
    assert torch.equal(BitDepth(name="bit-depth", bits=8).apply(image), image)


def test_resize_pad_keeps_entire_image_and_is_seeded_by_content():
    defence, area_fractions = ResizePad(name="resize-pad"), set()
    for value in range(200, 220):
        image = torch.full((3, 299, 200), value / 255)
        padded = defence.apply(image)
        assert padded.shape == image.shape
        assert torch.equal(padded, defence.apply(image.clone()))
        area_fractions.add(round(float(padded.mean() / image.mean()), 3))
    assert len(area_fractions) > 10
    assert (299 / 331) ** 2 - 0.005 < min(area_fractions) < max(area_fractions) < 1
