"""Geometry of boxes and feature map cells.

The overlap functions take xyxy boxes (..., 4) and broadcast. They equal MMDetection's
`bbox_overlaps`, which synchronizes the device to copy its epsilon.
"""

from typing import override

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn

NUM_RANK_FEATURES = 4 + 6 * 6  # the xyxy box, and 6 features for each of 6 sort keys

_MIN_AREA = 1e-6
_FIXED_POINT_SCALE = 1 << 16  # a power of two, so that float32 represents each step exactly
_COMPARISON_SHARPNESS = 40  # the slope of the sigmoid that compares two sort keys
_DUPLICATE_IOU = 0.6
_FULL_WEIGHT_SIZE_RATIO = 1.5  # a box that is smaller by more than this factor counts less
_FEATURE_SCALE = 4  # maps [0, 1] to [-2, 2] after centering


def compute_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the intersection over union (...) of broadcastable xyxy boxes (..., 4)."""
    intersection, union = _compute_intersection_and_union(boxes1, boxes2)
    return intersection / union


def compute_giou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the generalized IoU (...) of broadcastable xyxy boxes (..., 4)."""
    intersection, union = _compute_intersection_and_union(boxes1, boxes2)
    top_left = torch.minimum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = torch.maximum(boxes1[..., 2:], boxes2[..., 2:])
    enclosing_area = _compute_area(top_left, bottom_right).clamp(min=_MIN_AREA)
    return intersection / union - (enclosing_area - union) / enclosing_area


def compute_iof(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the intersection over foreground (...): the fraction of `boxes1` inside `boxes2`."""
    area = _compute_area(*boxes1.split(2, -1)).clamp(min=_MIN_AREA)
    return _compute_intersection(boxes1, boxes2) / area


def _compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height


def _compute_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    top_left = torch.maximum(boxes1[..., :2], boxes2[..., :2])
    return _compute_area(top_left, torch.minimum(boxes1[..., 2:], boxes2[..., 2:]))


def _compute_intersection_and_union(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    intersection = _compute_intersection(boxes1, boxes2)
    area_sum = _compute_area(*boxes1.split(2, -1)) + _compute_area(*boxes2.split(2, -1))
    return intersection, (area_sum - intersection).clamp(min=_MIN_AREA)


def compute_cell_coverage(boxes_xyxy: Tensor, grid_size: int) -> Tensor:
    """Compute the fraction of each box's area that lies in each cell of a square grid.

    `boxes_xyxy` (..., 4) is normalized to [0, 1], and the result is (..., grid_size ** 2).
    """
    edges = torch.arange(grid_size + 1, device=boxes_xyxy.device) / grid_size
    starts = torch.maximum(boxes_xyxy[..., :2, None], edges[:-1])
    lengths = (torch.minimum(boxes_xyxy[..., 2:, None], edges[1:]) - starts).clamp(min=0) + 1e-7
    columns, rows = (lengths / lengths.sum(-1, keepdim=True)).unbind(-2)
    return (rows[..., None] * columns[..., None, :]).flatten(-2)


def scale_extent(lengths: Tensor, numerator: int, denominator: int) -> Tensor:
    """Compute `lengths * numerator / denominator` in fixed point, identically on every device.

    CUDA divides floats by multiplying with the reciprocal. An image that ends exactly on a cell
    boundary could then extend just past it, and gain a row of cells.
    """
    scaled = (lengths * _FIXED_POINT_SCALE).long() * numerator
    return ((scaled + (denominator - 1)) // denominator).float() / _FIXED_POINT_SCALE


def compute_cell_centers(extent: Tensor, rows: int, columns: int) -> Tensor:
    """Return the xy centers (B, rows * columns, 2), normalized by the image `extent` (B, 2)."""
    x, y = (torch.arange(count, device=extent.device) + 0.5 for count in (columns, rows))
    return torch.stack(torch.meshgrid(x, y, indexing='xy'), dim=2).flatten(0, 1) / extent[:, None]


class CoordinateEmbedding(nn.Module):
    """Embeds cell centers linearly, so that a weighted mean of embeddings is also a position."""

    def __init__(self, embed_dims: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, embed_dims))

    @override
    def forward(self, extent: Tensor, rows: int, columns: int) -> Tensor:
        return (2 * compute_cell_centers(extent, rows, columns) - 1) @ self.weight


def compute_rank_features(boxes: Tensor, subject_probs: Tensor) -> Tensor:
    """Compute the soft rank of each box, for words such as "left", "second" and "bigger".

    Args:
        boxes: Normalized cxcywh boxes (N, K, 4).
        subject_probs: The probability (N, K) that a box is an instance of the expression's subject.

    Returns:
        Features (N, K, NUM_RANK_FEATURES): the xyxy box, its sort keys, their offsets from the
        instances' mean, and soft counts of the instances that precede and follow it by each key.
    """
    x, y, width, height = boxes.unbind(2)
    size, center_distance = (width * height).sqrt(), (boxes[..., :2] - 0.5).norm(dim=2)
    sort_keys = torch.stack([x, y, y + height / 2, size, height, center_distance], 2)
    is_greater = ((sort_keys[:, :, None] - sort_keys[:, None]) * _COMPARISON_SHARPNESS).sigmoid()
    xyxy = bbox_cxcywh_to_xyxy(boxes)
    is_distinct = compute_iou(xyxy[:, :, None], xyxy[:, None]) < _DUPLICATE_IOU
    instance_weights = subject_probs[:, None] * is_distinct
    # People ignore much smaller instances when they count.
    size_ratio = _FULL_WEIGHT_SIZE_RATIO * size[:, None] / size[..., None].clamp(min=1e-3)
    counts = [
        (weights[..., None] * comparison).sum(2).log1p()
        for weights in (instance_weights, instance_weights * size_ratio.clamp(max=1).square())
        for comparison in (is_greater, 1 - is_greater)
    ]
    offsets = sort_keys - compute_weighted_mean(sort_keys, subject_probs * size)
    geometry = _FEATURE_SCALE * torch.cat([xyxy - 0.5, sort_keys - 0.5, offsets], 2)
    return torch.cat([geometry, *counts], 2)


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Average `values` (N, K, C) with `weights` (N, K) into (N, 1, C)."""
    weights = weights[..., None] + 1e-4
    return (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
