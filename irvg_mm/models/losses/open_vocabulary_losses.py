"""The losses of `WordQueries`, and the targets and losses of `ClassFinder`."""

from collections.abc import Sequence

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.dist import all_reduce
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from irvg_mm.errors import InputError
from irvg_mm.language.class_names import IS_EXHAUSTIVE_KEY
from irvg_mm.models.layers.geometry import compute_giou, compute_iou
from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.models.losses.criterion import MASKED_LOGIT
from irvg_mm.models.utils.device import copy_to_device
from irvg_mm.records.matching import HIT_IOU_THRESHOLD
from irvg_mm.structures import ClassTargets, Detections, Targets

# `WordQueries`.
_MIN_TARGET_IOU = 0.3  # a target is ignored unless some box exceeds this IoU with it
_SOFT_LABEL_SHARPNESS = 12  # the inverse temperature of the softmax over IoUs
_IOU_MARGIN_WEIGHT = 2  # the logit penalty per unit of IoU below the best candidate's

# `ClassFinder`.
_MIN_MATCH_IOU = 0.05  # for a target's best proposal, which needs no `HIT_IOU_THRESHOLD`
_FULL_QUALITY_IOU = 0.75  # the IoU at which the quality label reaches 1
_MIN_QUALITY = 0.2
_NON_EXHAUSTIVE_WEIGHT = 0.25  # of negatives, where instances of the class may be unannotated
_BOX_LOSS_WEIGHT = 2.0


def compute_proposal_loss(scores: Tensor, boxes_xyxy: Tensor, targets: Targets) -> Tensor:
    """Compute cross-entropy of `scores` (N, K), with IoU soft labels of `boxes_xyxy` (N, K, 4)."""
    ious, valid_mask = _compute_target_ious(boxes_xyxy, targets)
    soft_labels = ((_SOFT_LABEL_SHARPNESS * ious).softmax(1) * valid_mask[:, None]).sum(2)
    soft_labels = soft_labels / valid_mask.sum(1, keepdim=True).clamp(min=1)
    return F.cross_entropy(scores, soft_labels, reduction='sum') / targets.expression_count


def compute_verification_loss(logits: Tensor, boxes_xyxy: Tensor, targets: Targets) -> Tensor:
    """Compute a multiple-instance softmax loss of `logits` (N, Q) and `boxes_xyxy` (N, Q, 4).

    The positives of each target compete jointly with "none" and the candidates that hit no target.
    """
    ious, valid_mask = _compute_target_ious(boxes_xyxy, targets)
    iou_margins = ious - ious.amax(1, keepdim=True)
    positive_mask = ((ious > HIT_IOU_THRESHOLD) | (iou_margins == 0)) & valid_mask[:, None]
    softmax_mask = positive_mask | ~positive_mask.any(2, keepdim=True)
    pair_logits = logits[..., None]
    penalized_logits = pair_logits + _IOU_MARGIN_WEIGHT * iou_margins
    log_numerator = torch.where(positive_mask, penalized_logits, MASKED_LOGIT).logsumexp(1)
    log_denominator = F.softplus(torch.where(softmax_mask, pair_logits, MASKED_LOGIT).logsumexp(1))
    target_losses = (log_denominator - log_numerator) * valid_mask
    present_losses = target_losses.sum(1) / valid_mask.sum(1).clamp(min=1)
    absent_losses = F.softplus(logits.logsumexp(1)) * ~targets.present
    return (present_losses + absent_losses).sum() / targets.expression_count


def compute_attribution_loss(base_logits: Tensor, token_logits: Tensor, targets: Targets) -> Tensor:
    """Attribute the rejection of a hard negative to its edited tokens.

    Without those tokens, `base_logits` (N, Q) and `token_logits` (N, Q, L) must predict "present".
    """
    edited_mask = targets.edited_token_mask
    assert edited_mask is not None
    penalties = F.softplus(-token_logits) * ~edited_mask[:, None]
    unedited_logits = (base_logits - penalties.sum(2)).logsumexp(1)
    return (F.softplus(-unedited_logits) * edited_mask.any(1)).sum() / targets.expression_count


def _compute_target_ious(boxes_xyxy: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    ious = compute_iou(boxes_xyxy[:, :, None], bbox_cxcywh_to_xyxy(targets.boxes)[:, None])
    return ious, targets.valid_mask & (ious.amax(1) > _MIN_TARGET_IOU)


def build_class_targets(
    samples: Sequence[DetDataSample], class_names: Sequence[str], device: torch.device
) -> ClassTargets:
    """Collate `samples` of a `ClassDataset`, whose expressions are `class_names` in order."""
    boxes, labels, negative_weights = [], [], []
    for sample in samples:
        records = [expression.record for expression in sample.expressions]
        names = [record.text for record in records if IS_EXHAUSTIVE_KEY in record.extra]
        if names != list(class_names):
            raise InputError(
                "OwnClassesIRVG needs a dataset of type='ClassDataset' with the same `classes`"
            )
        instances, image_size = sample.gt_instances, torch.tensor(sample.img_shape[::-1] * 2)
        # One row of padding keeps G above 0 in a batch without boxes.
        boxes.append(F.pad(instances.bboxes / image_size, (0, 0, 0, 1)))
        labels.append(F.pad(torch.eye(len(class_names))[instances.labels], (0, 0, 0, 1)))
        is_exhaustive = torch.tensor([bool(record.extra[IS_EXHAUSTIVE_KEY]) for record in records])
        negative_weights.append(torch.where(is_exhaustive, 1.0, _NON_EXHAUSTIVE_WEIGHT))
    padded = (pad_sequence(rows, batch_first=True) for rows in (boxes, labels, negative_weights))
    return ClassTargets(*(copy_to_device(tensor, device) for tensor in padded))


def compute_detection_losses(
    detections: Detections, targets: ClassTargets
) -> tuple[Tensor, Tensor]:
    """Return the Quality Focal Loss (Li et al., 2020) with beta = 1, and the GIoU loss."""
    with torch.no_grad():
        ious = compute_iou(detections.proposals_xyxy[:, :, None], targets.boxes_xyxy[:, None])
        is_best_proposal = (ious == ious.amax(1, keepdim=True)) & (ious > _MIN_MATCH_IOU)
        ious = ious * ((ious > HIT_IOU_THRESHOLD) | is_best_proposal)
        best_ious, gt_indices = ious.max(2, keepdim=True)
        # Ties all match, since one box may have several classes, as "pipe" and "cracked pipe".
        matches = ((ious == best_ious) & (best_ious > 0)).float()
        labels = (matches @ targets.labels).clamp(max=1)
        # Large objects match many proposals, so each is weighted by 1 / sqrt(match count).
        box_weights = (matches * matches.sum(1, keepdim=True).clamp(min=1).rsqrt()).amax(2)
        gt_boxes = gather_rows(targets.boxes_xyxy, gt_indices[..., 0])
        qualities = compute_iou(detections.boxes_xyxy, gt_boxes)[..., None] / _FULL_QUALITY_IOU
        soft_labels = labels * qualities.clamp(_MIN_QUALITY, 1)
        label_weights = torch.where(box_weights > 0, box_weights, 1)[..., None]
        label_weights = label_weights * torch.maximum(labels, targets.negative_weights[:, None])
        avg_factor = box_weights.sum()
        all_reduce(avg_factor, 'mean')
        avg_factor = avg_factor.clamp(min=1)
    modulating_factor = (detections.logits.sigmoid() - soft_labels).abs()
    class_losses = modulating_factor * F.binary_cross_entropy_with_logits(
        detections.logits, soft_labels, label_weights, reduction='none'
    )
    gious = compute_giou(detections.boxes_xyxy, gt_boxes)
    box_losses = _BOX_LOSS_WEIGHT * box_weights * (1 - gious)
    return class_losses.sum() / avg_factor, box_losses.sum() / avg_factor
