"""Per-image resizing and translation, implemented as batched operations."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F


def resize_into_boxes(
    images: Tensor, output_shape: Sequence[int], boxes: Sequence[Sequence[float]]
) -> Tensor:
    """Resize each image bilinearly into its box in a zero-filled output.

    Args:
        images: Shape (N, C, H, W).
        output_shape: The height and width of the output.
        boxes: For each image, (height, top, width, left) in output pixels. The part of a box
            that is outside the output is cropped.

    Returns:
        A differentiable tensor of shape (N, C, *output_shape).
    """
    dtype = torch.promote_types(images.dtype, torch.float32)
    height, top, width, left = create_device_tensor(boxes, dtype, images.device).T
    resized_rows = _resample_rows(images, output_shape[0], height, top)
    return _resample_rows(resized_rows.mT, output_shape[1], width, left).mT


def create_device_tensor(
    values: Sequence[object], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Create a tensor on `device` without a blocking copy, which would synchronize with the GPU."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def _resample_rows(images: Tensor, output_height: int, size: Tensor, start: Tensor) -> Tensor:
    """Interpolate linearly by weighted sums of whole rows: several times as fast as grid_sample."""
    input_height = images.shape[2]
    row_centers = torch.arange(output_height, device=images.device) + 0.5
    fractions = (row_centers - start[:, None]) / size[:, None]
    positions = (fractions * input_height - 0.5).clamp(0, input_height - 1)
    is_inside = (fractions > 0) & (fractions < 1)
    weights = torch.stack([1 - positions.frac(), positions.frac()], 2).mul(is_inside[..., None])
    row_pairs = torch.stack([positions.floor(), positions.ceil()], 2).long().flatten(1)
    return cast(Tensor, _RowInterpolation.apply(images, row_pairs, weights.to(images).flatten(1)))


class _RowInterpolation(torch.autograd.Function):
    """Blends pairs of rows. The backward pass also gathers, which is faster than scattering."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, row_pairs: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(row_pairs, weights)
        ctx.input_height = images.shape[2]
        offsets = torch.arange(0, row_pairs.shape[1], 2, device=row_pairs.device)
        return _sum_rows(images, row_pairs, weights, offsets[None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        row_pairs, weights = ctx.saved_tensors
        sorted_rows, permutation = row_pairs.sort(stable=True)
        input_rows = torch.arange(ctx.input_height, device=row_pairs.device)
        offsets = torch.searchsorted(sorted_rows, input_rows.repeat(len(row_pairs), 1))
        sorted_weights = weights.gather(1, permutation)
        return _sum_rows(gradient, permutation // 2, sorted_weights, offsets), None, None


def _sum_rows(images: Tensor, row_indices: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Compute weighted sums of each image's rows. Each of `offsets` starts a new output row."""
    image_count, channel_count, height, width = images.shape
    planes = torch.arange(image_count * channel_count, device=images.device)
    planes = planes.view(image_count, channel_count, 1)
    return F.embedding_bag(
        (planes * height + row_indices[:, None]).flatten(),
        images.reshape(-1, width),
        (planes * row_indices.shape[1] + offsets[:, None]).flatten(),
        per_sample_weights=weights.repeat(1, channel_count).flatten(),
        mode="sum",
    ).view(image_count, channel_count, -1, width)
