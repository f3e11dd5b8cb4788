import pytest
import torch
from torch.nn import functional as F

from sea_eval.attackers.techniques.warps import resize_into_boxes
from tests.attackers.helpers import create_batch, create_inputs


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_resize_into_boxes_matches_interpolate(dtype):
    images = create_batch(1)[0] / 255
    expected = torch.zeros(1, 3, 30, 30)
    expected[..., 2:27, :26] = F.interpolate(images, (25, 29), mode="bilinear")[..., 3:]
    actual = resize_into_boxes(images.to(dtype), (30, 30), [(25, 2, 29, -3)])
    torch.testing.assert_close(actual, expected.to(dtype), atol=0.01, rtol=0)


def test_resize_into_boxes_passes_gradcheck():
    images = create_inputs(3, 5, 6).requires_grad_()
    boxes = [(9.5, -2, 11, -3.2), (2.5, 1, 3, 2), (7, 0, 4, 9)]  # enlarged, shrunk, out of bounds
    assert torch.autograd.gradcheck(lambda inputs: resize_into_boxes(inputs, (7, 4), boxes), images)
