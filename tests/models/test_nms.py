import pytest
import torch

from irvg_mm.models.layers.geometry import compute_iou
from irvg_mm.models.task_modules.nms import (
    apply_box_voting,
    apply_cluster_nms,
    apply_fast_nms,
    apply_greedy_nms,
)

# Each box overlaps only its neighbors.
CHAIN_OVERLAP_MASK = torch.tensor([[[1, 1, 0], [1, 1, 1], [0, 1, 1]]]).bool()


def test_fast_nms_lets_suppressed_boxes_suppress():
    keep_mask = apply_fast_nms(torch.tensor([[3.0, 2, 1]]), CHAIN_OVERLAP_MASK)
    assert keep_mask.tolist() == [[True, False, False]]


def test_fast_nms_breaks_ties_by_index():
    assert apply_fast_nms(torch.ones(1, 3), CHAIN_OVERLAP_MASK).tolist() == [[True, False, False]]


@pytest.mark.parametrize('seed', range(3))
def test_cluster_nms_converges_to_greedy_nms(seed):
    starts = torch.rand(30, 2, generator=torch.Generator().manual_seed(seed))
    boxes = torch.cat([starts, starts + 0.5], 1)
    overlap_mask = compute_iou(boxes[:, None], boxes[None]) > 0.4
    keep_mask = apply_cluster_nms(-torch.arange(30.0)[None], overlap_mask[None], num_iterations=30)
    assert keep_mask[0].nonzero()[:, 0].tolist() == apply_greedy_nms(boxes.tolist(), 0.4, 30)


def test_box_voting_averages_overlapping_boxes():
    boxes = torch.tensor([0.0, 4, 12])[None, :, None].expand(1, 3, 4)
    vote_logits, indices = torch.tensor([[3.0, 1, 1]]).log(), torch.tensor([[2, 0]])
    voted_boxes = apply_box_voting(boxes, vote_logits, CHAIN_OVERLAP_MASK, indices)
    assert voted_boxes[0, :, 0].tolist() == pytest.approx([8, 1])
