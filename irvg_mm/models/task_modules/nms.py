"""Non-maximum suppression (NMS) and box voting.

The tensor functions have static output shapes and no data-dependent branches, so that they compile
and export to ONNX.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.models.losses.criterion import MASKED_LOGIT
from irvg_mm.utils.boxes import Box, compute_box_iou


def apply_cluster_nms(scores: Tensor, overlap_mask: Tensor, num_iterations: int) -> Tensor:
    """Apply Cluster-NMS (Zheng et al., 2020), which converges to greedy NMS.

    Args:
        scores: (N, K). On a tie, the lower index wins.
        overlap_mask: (N, K, K), True at [n, i, j] if box j may suppress box i.
        num_iterations: Each iteration ignores the boxes that the previous one suppressed.

    Returns:
        The keep mask (N, K).
    """
    indices = torch.arange(scores.shape[1], device=scores.device)
    row_scores, column_scores = scores[:, :, None], scores[:, None]
    wins_tie = (column_scores == row_scores) & (indices < indices[:, None])
    suppression_mask = overlap_mask & ((column_scores > row_scores) | wins_tie)
    keep_mask = ~suppression_mask.any(2)
    for _ in range(num_iterations - 1):
        keep_mask = ~(suppression_mask & keep_mask[:, None]).any(2)
    return keep_mask


def apply_fast_nms(scores: Tensor, overlap_mask: Tensor) -> Tensor:
    """Apply Fast NMS (Bolya et al., 2019), which is one iteration of `apply_cluster_nms`."""
    return apply_cluster_nms(scores, overlap_mask, num_iterations=1)


def apply_box_voting(
    boxes: Tensor, vote_logits: Tensor, overlap_mask: Tensor, indices: Tensor | None = None
) -> Tensor:
    """Replace each box by the weighted mean of itself and the boxes that overlap it.

    Args:
        boxes: (N, K, 4).
        vote_logits: (N, K), whose softmax over the voters gives the weights.
        overlap_mask: (N, K, K), True at [n, i, j] if box j votes for box i.
        indices: (N, Q), the boxes to return. By default all K are returned.
    """
    box_indices = torch.arange(boxes.shape[1], device=boxes.device)
    voter_mask = overlap_mask | (box_indices == box_indices[:, None])
    if indices is not None:
        voter_mask = gather_rows(voter_mask, indices)
    return torch.where(voter_mask, vote_logits[:, None], MASKED_LOGIT).softmax(2) @ boxes


def apply_greedy_nms(
    boxes: Sequence[Box], iou_threshold: float, max_count: int, kept_boxes: Sequence[Box] = ()
) -> list[int]:
    """Return up to `max_count` indices into xyxy `boxes`, which are sorted by descending score.

    `kept_boxes` were selected earlier, and suppress boxes too.
    """
    kept_boxes = list(kept_boxes)
    indices: list[int] = []
    for index, box in enumerate(boxes):
        if len(indices) >= max_count:
            break
        if all(compute_box_iou(box, kept_box) <= iou_threshold for kept_box in kept_boxes):
            kept_boxes.append(box)
            indices.append(index)
    return indices
