import math

import pytest
import torch

from irvg_mm.models import AllQueriesAssigner, OneToOneAssigner
from irvg_mm.models.losses.criterion import Criterion
from irvg_mm.structures import Heatmaps, Targets

EXISTENCE_LOSS, BOX_LOSS = dict(type='ExistenceLoss'), dict(type='BoxLoss')
LEFT_BOX, RIGHT_BOX, FAR_BOX = [0.3, 0.5, 0.2, 0.2], [0.7, 0.5, 0.2, 0.2], [0.1, 0.1, 0.1, 0.1]


def make_targets(*boxes):
    """Build `Targets` from one list of ground-truth boxes per expression."""
    max_count = max(*map(len, boxes), 1)
    padded = torch.tensor([row + [[0.5] * 4] * (max_count - len(row)) for row in boxes])
    valid_mask = torch.tensor([[index < len(row) for index in range(max_count)] for row in boxes])
    counts = torch.tensor([max(valid_mask.sum(), 1), len(boxes)]).float()
    return Targets(padded, valid_mask, *counts, torch.tensor(False), torch.tensor(max_count > 1))


def make_criterion(joint_softmax, loss_existence=EXISTENCE_LOSS, loss_box=BOX_LOSS):
    return Criterion(loss_existence, loss_box, joint_softmax)


def test_existence_loss_sums_stages_and_averages_queries():
    # P(present) is 3/4 for the first query and 1/2 for the second, in each of three stages.
    logits, targets = torch.tensor([math.log(3), 0]).expand(3, 2, 2), make_targets([LEFT_BOX], [])
    assignment = AllQueriesAssigner()(torch.rand(2, 2, 4), targets)
    present_loss = (math.log(4 / 3) + math.log(2)) / 2
    absent_loss = (math.log(4) + math.log(2)) / 2
    loss = make_criterion(joint_softmax=False).compute_existence_loss(logits, assignment, targets)
    assert loss.item() == pytest.approx(3 * (present_loss + absent_loss) / 2)


def test_assigner_matches_best_query_and_ignores_other_hits():
    targets = make_targets([LEFT_BOX], [])
    assignment = OneToOneAssigner()(
        torch.tensor([[[0.31, *LEFT_BOX[1:]], LEFT_BOX, FAR_BOX]] * 2), targets
    )
    assert assignment.is_positive.tolist() == [[False, True, False], [False] * 3]
    assert assignment.is_spared.tolist() == [[True, False, False], [False] * 3]

    odds = torch.tensor([[[9.0, 6, 1], [1, 1, 1]]])
    loss = make_criterion(joint_softmax=True).compute_existence_loss(
        odds.log(), assignment, targets
    )
    assert loss.item() == pytest.approx((-math.log(6 / 8) - math.log(1 / 4)) / 2)


def test_assigner_matches_one_to_one_and_positives_do_not_compete():
    # The first query is the nearest to both boxes.
    targets = make_targets([RIGHT_BOX, LEFT_BOX])
    assignment = OneToOneAssigner()(
        torch.tensor([[[0.4, 0.5, 0.4, 0.2], FAR_BOX, [0.9, 0.9, 0.2, 0.2]]]), targets
    )
    assert assignment.is_positive.tolist() == [[True, False, True]]
    assert assignment.box_index[assignment.is_positive].tolist() == [1, 0]

    odds = torch.tensor([[[6.0, 1, 2]]])
    loss = make_criterion(joint_softmax=True).compute_existence_loss(
        odds.log(), assignment, targets
    )
    assert loss.item() == pytest.approx((-math.log(6 / 8) - math.log(2 / 4)) / 2)


def test_assigner_drops_farthest_target_if_targets_outnumber_queries():
    assignment = OneToOneAssigner()(
        torch.tensor([[LEFT_BOX, RIGHT_BOX]]), make_targets([FAR_BOX, RIGHT_BOX, LEFT_BOX])
    )
    assert assignment.box_index.tolist() == [[2, 1]] and assignment.is_positive.all()


def test_sigmoid_loss_classifies_queries_independently():
    targets = make_targets([LEFT_BOX])
    assignment = OneToOneAssigner()(torch.tensor([[LEFT_BOX, FAR_BOX]]), targets)
    criterion = make_criterion(joint_softmax=True, loss_existence=dict(type='FocalLoss'))
    loss = criterion.compute_existence_loss(torch.tensor([[[3.0, 1]]]).log(), assignment, targets)
    expected = 0.25 * (1 / 4) ** 2 * math.log(4 / 3) + 0.75 * (1 / 2) ** 2 * math.log(2)
    assert loss.item() == pytest.approx(expected, rel=1e-5) and not criterion.joint_softmax


# The second box is shifted by (0.2, 0.2): intersection 0.04, union 0.28, enclosing area 0.36.
GIOU = 0.04 / 0.28 - 0.08 / 0.36


@pytest.mark.parametrize(
    ('loss_box', 'expected'),
    [
        (BOX_LOSS, 2 * (3 * (1 - GIOU) + 7 * 0.4)),
        (dict(type='DIoULoss'), 1 - 0.04 / 0.28 + 0.08 / 0.72),
        ([dict(type='GIoULoss', loss_weight=2), dict(type='L1Loss')], 2 * (1 - GIOU) + 0.8),
    ],
)
def test_box_loss_matches_reference_and_ignores_zero_weights(loss_box, expected):
    boxes = torch.tensor([[0.4] * 4, [0.6, 0.6, 0.4, 0.4], FAR_BOX])
    weights, targets = torch.tensor([True, True, False]), make_targets([[0.4] * 4])
    loss = make_criterion(joint_softmax=False, loss_box=loss_box).compute_box_loss(
        boxes, targets.boxes[0], weights, targets
    )
    assert loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ('centers', 'odds'),
    [
        ([(0.3, 0.2)], 1),
        ([(0.7, 0.2)], 2),
        ([(0.6, 0.9)], 3),
        ([(1.0, 1.0)], 4),
        ([(0.3, 0.2), (1.0, 1.0)], (1 * 4) ** 0.5),
    ],
)
def test_centerpoint_loss_is_cross_entropy_over_unpadded_cells(build_model, centers, odds):
    # The image is 1.5 cells wide and 2 high, so the second column starts at two thirds of it.
    logits = torch.tensor([[1.0, 2, 0], [3, 4, 0]]).log().expand(2, 2, 3)
    heatmaps = Heatmaps(logits, torch.tensor([[1.5, 2.0]] * 2))
    targets = make_targets([[*center, 0.1, 0.1] for center in centers], [])
    loss = build_model().network.center_head.loss(heatmaps, targets)['loss_centerpoint']
    assert loss.item() == pytest.approx(-5 * math.log(odds / 10))
