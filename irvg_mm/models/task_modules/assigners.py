"""Assigners, which match queries to ground-truth boxes.

An assigner is called as `assigner(boxes, targets) -> Assignment`, with query `boxes` (N, Q, 4) in
normalized cxcywh. One that cannot handle multiple targets sets `takes_one_box = True`.
"""

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from irvg_mm.models.layers.geometry import compute_giou, compute_iou
from irvg_mm.records.matching import HIT_IOU_THRESHOLD
from irvg_mm.structures import Assignment, Targets

_MASKED_GIOU = -2.0  # below the GIoU range of [-1, 1]


@TASK_UTILS.register_module()
class AllQueriesAssigner:
    """Assigns the single target to every query, as in the paper."""

    takes_one_box = True

    def __call__(self, boxes: Tensor, targets: Targets) -> Assignment:
        """Weight each query by 1 / Q, so that the losses are averaged over the queries."""
        is_positive = targets.present[:, None].expand(boxes.shape[:2])
        zeros = torch.zeros_like(is_positive)
        return Assignment(zeros.long(), is_positive, zeros, weight=1 / boxes.shape[1])


@TASK_UTILS.register_module()
class OneToOneAssigner:
    """Greedy one-to-one matching by descending GIoU.

    Hungarian matching would need a device synchronization, and rarely gives another result.
    """

    def __call__(self, boxes: Tensor, targets: Targets) -> Assignment:
        """Match `boxes` to `targets`. Unmatched queries above the hit IoU are ignored."""
        gious = compute_giou(*_broadcast_pairs(boxes, targets))
        gious = gious.masked_fill(~targets.valid_mask[:, None], _MASKED_GIOU)
        pair_indices = torch.arange(gious[0].numel(), device=boxes.device).view_as(gious[0])
        match_mask = torch.zeros_like(gious, dtype=torch.bool)
        for _ in range(min(pair_indices.shape)):
            best_index = gious.flatten(1).argmax(1)
            new_match = (pair_indices == best_index[:, None, None]) & (gious > _MASKED_GIOU)
            match_mask = match_mask | new_match
            used_mask = new_match.any(2, keepdim=True) | new_match.any(1, keepdim=True)
            gious = gious.masked_fill(used_mask, _MASKED_GIOU)
        is_positive = match_mask.any(2)
        ignore_mask = compute_hit_mask(boxes, targets).any(2) & ~is_positive
        return Assignment(match_mask.long().argmax(2), is_positive, ignore_mask)


def compute_hit_mask(boxes: Tensor, targets: Targets) -> Tensor:
    """Return (N, Q, G): whether cxcywh `boxes` (N, Q, 4) exceed the hit IoU with each target."""
    ious = compute_iou(*_broadcast_pairs(boxes, targets))
    return (ious > HIT_IOU_THRESHOLD) & targets.valid_mask[:, None]


def _broadcast_pairs(boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    return bbox_cxcywh_to_xyxy(boxes)[:, :, None], bbox_cxcywh_to_xyxy(targets.boxes)[:, None]
