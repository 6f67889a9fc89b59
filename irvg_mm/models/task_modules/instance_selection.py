"""Rule-based selection of the detected instances that a parsed expression refers to.

Every condition is a probability and they are multiplied, so one failed condition rejects a box.
Boxes are normalized. The constants are part of the behavior of fine-tuned models, except for the
two logit thresholds, which `search_thresholds` tunes on validation images.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from irvg_mm.models.language_models.expression_parser import SPATIAL_TERMS, ParsedExpressions
from irvg_mm.models.layers.geometry import compute_iof, compute_iou
from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.models.task_modules.nms import apply_box_voting, apply_cluster_nms
from irvg_mm.records.matching import HIT_IOU_THRESHOLD
from irvg_mm.structures import ClassTargets, Detections

SUPPRESSED_LOGIT = -30.0
_NMS_IOU_THRESHOLD = 0.4
_NMS_ITERATIONS = 3
_NESTED_IOF_THRESHOLD, _NESTED_IOU_THRESHOLD = 0.8, 0.15  # a nested box is a duplicate too
_VOTING_IOU_THRESHOLD = 0.6
_VOTING_EXPONENT = 2  # a vote is weighted by this power of its probability

_LOGIT_SCALE = 1.5
_SPATIAL_SHARPNESS = 40  # the logit per unit of normalized distance
_RANK_SHARPNESS = 2  # the log probability lost per rank of difference
_COUNT_MARGIN = 1.4  # a box counts fully at this multiple of the last required box's probability
_MAX_EDGE_DISTANCE, _MAX_EDGE_DISTANCE_PLURAL = 0.6, 0.5  # for "on the left" and similar terms
_MAX_CENTER_DISTANCE = 0.25  # for "in the middle"
_VERTICAL_CENTER_WEIGHT = 0.25  # "middle" is mostly horizontal
_LOG_AREA_SCALE = 0.125
_MIN_MEMBERSHIP = 0.5
_MAX_NEAR_GAP, _NEAR_GAP_SCALE = 0.15, 0.5  # for "next to"

# The columns of `directions` and `relations`. Left, right, top and bottom precede `_MIDDLE`.
_MIDDLE, _BIG, _NEAREST, _NEAR = map(SPATIAL_TERMS.index, ('middle', 'big', 'nearest', 'near'))

DEFAULT_THRESHOLDS = (-1.0, -0.4)  # logits, for class presence and for counting an instance
_SEARCH_GRID = (-2.5, 1, 36)  # the arguments of `torch.linspace`
_FALSE_ALARM_COST = 2  # relative to a missed target
# Validation sets are small, so decisions are soft and an L2 penalty favors the defaults.
_DECISION_TEMPERATURE = 0.3
_PRIOR_WEIGHT = 0.01


class Anchor(NamedTuple):
    """The best detection of the reference class, such as the shark in "the cell by the shark"."""

    logits: Tensor  # (N,)
    boxes_xyxy: Tensor  # (N, 4)


class Selection(NamedTuple):
    """The output of `select_instances`."""

    best_indices: Tensor  # (N,)
    scores: Tensor  # (N,), the probability that a target is present
    additional_probs: Tensor  # (N, Q), of being an additional target; 0 if rejected
    referent_probs: Tensor  # (N, Q), of being the referred object
    mismatch_probs: Tensor  # (N, 3), of the class name, the spatial conditions and the count


def suppress_duplicates(logits: Tensor, boxes_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """Apply Cluster-NMS and box voting to `logits` (N, Q) and `boxes_xyxy` (N, Q, 4).

    Returns the logits, with `SUPPRESSED_LOGIT` for duplicates, and the voted boxes.
    """
    pairs = boxes_xyxy[:, :, None], boxes_xyxy[:, None]
    ious, iofs = compute_iou(*pairs), compute_iof(*pairs)
    is_nested = torch.maximum(iofs, iofs.mT) > _NESTED_IOF_THRESHOLD
    overlap_mask = (ious > _NMS_IOU_THRESHOLD) | (is_nested & (ious > _NESTED_IOU_THRESHOLD))
    keep_mask = apply_cluster_nms(logits, overlap_mask, _NMS_ITERATIONS)
    vote_logits = _VOTING_EXPONENT * F.logsigmoid(logits)
    voted_boxes = apply_box_voting(boxes_xyxy, vote_logits, ious > _VOTING_IOU_THRESHOLD)
    return torch.where(keep_mask, logits, SUPPRESSED_LOGIT), voted_boxes


def select_anchor(logits: Tensor, boxes_xyxy: Tensor) -> Anchor:
    """Return the top detection of `logits` (N, Q) and `boxes_xyxy` (N, Q, 4)."""
    best_logits, indices = logits.max(1)
    return Anchor(best_logits, gather_rows(boxes_xyxy, indices[:, None])[:, 0])


def select_instances(
    parsed: ParsedExpressions,
    logits: Tensor,
    boxes_xyxy: Tensor,
    word_match_probs: Tensor,
    anchor: Anchor,
    thresholds: Tensor,
) -> Selection:
    """Apply the position, size and count conditions of N expressions to Q detections each.

    Args:
        parsed: The parsed expressions.
        logits: (N, Q), the logits of the subject class after `suppress_duplicates`.
        boxes_xyxy: (N, Q, 4), the corresponding boxes.
        word_match_probs: (N, Q), the probability that the unparsed words match a box.
        anchor: The reference object. It is ignored where `parsed.anchor` is -1.
        thresholds: (2,), the logit thresholds for class presence and for counting an instance.
    """
    class_probs, instance_probs = _compute_detection_probs(logits - thresholds[:, None, None])
    distances = _compute_term_distances(bbox_xyxy_to_cxcywh(boxes_xyxy), anchor.boxes_xyxy)
    anchor_probs = _compute_detection_probs(anchor.logits - thresholds[0])
    spatial_probs = (
        torch.where(parsed.anchor >= 0, anchor_probs, 1)[:, None]
        * _compute_relation_probs(parsed, boxes_xyxy, anchor.boxes_xyxy)
        * _compute_position_probs(parsed, distances)
    )
    presence_probs = class_probs * spatial_probs * word_match_probs
    member_probs = instance_probs * spatial_probs * word_match_probs

    num_boxes = logits.shape[1]
    box_indices = torch.arange(num_boxes, device=logits.device)
    required_counts = torch.maximum(parsed.rank, parsed.target_count)[:, None]
    sorted_probs, score_order = member_probs.sort(dim=1, descending=True)
    last_required_probs = sorted_probs.gather(1, (required_counts - 1).clamp(max=num_boxes - 1))
    count_probs = torch.where(required_counts > 1, last_required_probs, 1)[:, 0]
    # Normalized so that the top boxes count even with low scores. Presence is scored separately.
    normalizer = (_COUNT_MARGIN * last_required_probs).clamp(1e-12, 1.0)
    memberships = (member_probs / normalizer).clamp(max=1)

    anchor_terms = parsed.relations[:, _NEAREST:_NEAR]
    sort_terms = torch.cat([parsed.directions[:, :_NEAREST], anchor_terms], 1)
    sort_keys = (distances * sort_terms[:, None]).sum(2)
    sort_keys = torch.where(parsed.is_reversed[:, None], -sort_keys, sort_keys)
    precedes = (_SPATIAL_SHARPNESS * (sort_keys[..., None] - sort_keys[:, None])).sigmoid()
    soft_ranks = (precedes * (box_indices != box_indices[:, None]) * memberships[:, None]).sum(2)
    rank_probs = (-_RANK_SHARPNESS * (soft_ranks - (parsed.rank[:, None] - 1)).abs()).exp()
    is_sorted, is_plural = sort_terms.sum(1, keepdim=True) > 0, parsed.is_plural[:, None]
    # "The cells on the left" means all that are there; "the leftmost cells" means the first k.
    is_top_k = is_sorted & (parsed.is_ordinal | (sort_terms[:, _BIG:].sum(1) > 0))[:, None]
    uses_rank = is_sorted & (is_top_k | ~is_plural)
    referent_scores = torch.where(uses_rank, memberships * rank_probs, member_probs)
    best_indices = referent_scores.argmax(1, keepdim=True)

    member_mask = memberships > _MIN_MEMBERSHIP
    preceding_members = (sort_keys[:, None] < sort_keys[..., None]) & member_mask[:, None]
    key_ranks = torch.where(member_mask, preceding_members.long().sum(2), num_boxes)
    score_ranks = (score_order[..., None] == box_indices).long().argmax(1)
    ranks = torch.where(is_top_k, key_ranks, score_ranks)
    counts = member_mask.long().sum(1, keepdim=True)
    counts = torch.where(is_top_k, (counts + 1) // 2, counts)  # k defaults to half of the members
    counts = torch.where(parsed.target_count[:, None] > 0, required_counts, counts)
    additional_probs = memberships * ((ranks < counts) & is_plural & (box_indices != best_indices))

    scores = torch.minimum(presence_probs.amax(1), count_probs)
    name_probs = class_probs.amax(1)
    condition_probs = (class_probs * spatial_probs).amax(1) / name_probs.clamp(min=1e-12)
    mismatch_probs = 1 - torch.stack([name_probs, condition_probs, count_probs], 1)
    score_sums = referent_scores.sum(1, keepdim=True).clamp(min=1e-30)
    referent_probs = scores[:, None] * referent_scores / score_sums
    return Selection(best_indices[:, 0], scores, additional_probs, referent_probs, mismatch_probs)


def _compute_detection_probs(margins: Tensor) -> Tensor:
    """A sigmoid whose small values keep their ratios in ONNX Runtime, which rounds them to 0."""
    return F.logsigmoid(_LOGIT_SCALE * margins).exp()


def _compute_term_distances(boxes: Tensor, anchor_xyxy: Tensor) -> Tensor:
    """Return (N, Q, terms), a sort key for each of `SPATIAL_TERMS` but "near". Lower is better."""
    x, y, width, height = boxes.unbind(2)
    center_distance = ((x - 0.5).square() + (y - 0.5).square() * _VERTICAL_CENTER_WEIGHT).sqrt()
    size = (width * height).clamp(min=1e-8).log() * _LOG_AREA_SCALE
    anchor_offsets = boxes[..., :2] - bbox_xyxy_to_cxcywh(anchor_xyxy)[:, None, :2]
    anchor_distance = anchor_offsets.square().sum(2).sqrt()
    return torch.stack([x, 1 - x, y, 1 - y, center_distance, -size, size, anchor_distance], 2)


def _compute_position_probs(parsed: ParsedExpressions, distances: Tensor) -> Tensor:
    """Score absolute positions: the leftmost fish need not be "the fish on the left"."""
    max_distance = torch.where(parsed.is_plural, _MAX_EDGE_DISTANCE_PLURAL, _MAX_EDGE_DISTANCE)
    edge_margins = max_distance[:, None, None] - distances[..., :_MIDDLE]
    margins = torch.cat([edge_margins, _MAX_CENTER_DISTANCE - distances[..., _MIDDLE:_BIG]], 2)
    term_mask = parsed.directions[:, None, :_BIG] * ~parsed.is_ordinal[:, None, None]
    return (term_mask * F.logsigmoid(_SPATIAL_SHARPNESS * margins)).sum(2).exp()


def _compute_relation_probs(
    parsed: ParsedExpressions, boxes_xyxy: Tensor, anchor_xyxy: Tensor
) -> Tensor:
    """Score positions relative to the anchor, which cannot be its own target."""
    anchor_xyxy = anchor_xyxy[:, None]
    (starts, ends), (anchor_start, anchor_end) = boxes_xyxy.split(2, 2), anchor_xyxy.split(2, 2)
    dx, dy = ((starts + ends - anchor_start - anchor_end) / 2).unbind(2)
    gap = torch.maximum(starts - anchor_end, anchor_start - ends).relu().square().sum(2).sqrt()
    margins = torch.stack([-dx, dx, -dy, dy, (_MAX_NEAR_GAP - gap) * _NEAR_GAP_SCALE], 2)
    term_mask = torch.cat([parsed.relations[:, :_MIDDLE], parsed.relations[:, _NEAR:]], 1)[:, None]
    is_other_class = (parsed.anchor != parsed.subject)[:, None]
    is_distinct = is_other_class | (compute_iou(boxes_xyxy, anchor_xyxy) < _NMS_IOU_THRESHOLD)
    return (term_mask * F.logsigmoid(_SPATIAL_SHARPNESS * margins)).sum(2).exp() * is_distinct


class DetectionMatches(NamedTuple):
    """Detections compared with the ground truth, with one row per image and class."""

    logits: Tensor  # (rows, Q)
    hits: Tensor  # (rows, Q), 1 for a true positive
    gt_counts: Tensor  # (rows,)
    negative_weights: Tensor  # (rows,), as in `ClassTargets`


def match_detections(detections: Detections, targets: ClassTargets) -> DetectionMatches:
    """Apply per-class NMS to `detections` and compare them with `targets`. Returns CPU tensors."""
    num_classes = detections.logits.shape[2]
    logits, boxes_xyxy = suppress_duplicates(
        detections.logits.mT.flatten(0, 1), detections.boxes_xyxy.repeat_interleave(num_classes, 0)
    )
    class_mask = targets.labels.mT.flatten(0, 1)
    gt_boxes = targets.boxes_xyxy.repeat_interleave(num_classes, 0)
    ious = compute_iou(boxes_xyxy[:, :, None], gt_boxes[:, None])
    hits = ((ious > HIT_IOU_THRESHOLD) * class_mask[:, None]).amax(2)
    fields = logits, hits, class_mask.sum(1), targets.negative_weights.flatten()
    return DetectionMatches(*(tensor.cpu() for tensor in fields))


def search_thresholds(matches: Sequence[DetectionMatches]) -> Tensor:
    """Return (2,): the presence threshold of minimum cost, and the instance one of maximum F1."""
    logits, hits, gt_counts, negative_weights = map(torch.cat, zip(*matches, strict=True))
    thresholds = torch.linspace(*_SEARCH_GRID)
    positives = (gt_counts > 0).float()
    negatives = (1 - positives) * negative_weights
    # F1 weights the rows equally, and uses only exhaustively annotated ones.
    f1_weights = (negative_weights == 1) * positives / gt_counts.clamp(min=1)
    costs = []
    for threshold in thresholds:
        accepted = ((logits - threshold) / _DECISION_TEMPERATURE).sigmoid()
        presence = accepted.amax(1)
        miss_rate = ((1 - presence) * positives).sum() / positives.sum().clamp(min=1)
        false_alarm_rate = (presence * negatives).sum() / negatives.sum().clamp(min=1)
        true_positive_count = (f1_weights * (accepted * hits).sum(1)).sum()
        predicted_count = (f1_weights * accepted.sum(1)).sum()
        gt_count = (f1_weights * gt_counts).sum()
        f1 = 2 * true_positive_count / (predicted_count + gt_count).clamp(min=1e-6)
        costs.append(torch.stack([miss_rate + _FALSE_ALARM_COST * false_alarm_rate, 1 - f1]))
    penalty = _PRIOR_WEIGHT * (thresholds[:, None] - torch.tensor(DEFAULT_THRESHOLDS)).square()
    return thresholds[(torch.stack(costs) + penalty).argmin(0)]
