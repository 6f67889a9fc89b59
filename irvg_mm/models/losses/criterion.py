"""The loss terms of the paper, and `Criterion`, which applies them to the decoder's queries."""

from collections.abc import Sequence

import torch
from mmdet.models.losses import CrossEntropyLoss, weight_reduce_loss
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import ConfigType
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.models.layers.geometry import compute_giou
from irvg_mm.structures import Assignment, Targets

MASKED_LOGIT = -1e4  # finite, because -inf gives NaN in a sigmoid loss


@MODELS.register_module()
class ExistenceLoss(CrossEntropyLoss):
    """Cross-entropy on the presence of the target (equation 1 of the paper)."""


@MODELS.register_module()
class CenterpointLoss(CrossEntropyLoss):
    """Cross-entropy on the cell that contains the target's center (the paper's L_key)."""

    def __init__(self, *, loss_weight: float = 5.0) -> None:
        super().__init__(loss_weight=loss_weight)


@MODELS.register_module()
class BoxLoss(nn.Module):
    """GIoU loss plus L1 loss on cxcywh coordinates (equation 2 of the paper).

    Args:
        giou_weight: The weight of the GIoU term.
        l1_weight: The weight of the L1 term, which is summed over the four coordinates.
        loss_weight: The weight of both terms in equation 3.
    """

    def __init__(
        self, *, giou_weight: float = 3.0, l1_weight: float = 7.0, loss_weight: float = 2.0
    ) -> None:
        super().__init__()
        self.giou_weight = giou_weight * loss_weight
        self.l1_weight = l1_weight * loss_weight

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
    ) -> Tensor:
        """Compute the loss of xyxy boxes. `pred`, `target` and `weight` are (M, 4)."""
        l1_losses = (bbox_xyxy_to_cxcywh(pred) - bbox_xyxy_to_cxcywh(target)).abs().sum(1)
        losses = self.giou_weight * (1 - compute_giou(pred, target)) + self.l1_weight * l1_losses
        weight = None if weight is None else weight.mean(1)
        return weight_reduce_loss(losses, weight, avg_factor=avg_factor)


class Criterion(nn.Module):
    """Applies MMDetection losses to the queries of all decoder stages, and sums over the stages.

    Args:
        loss_existence: The config of a classification loss.
        loss_box: The config of a loss on normalized xyxy boxes, or a list of them.
        joint_softmax: Whether all queries and a "none" class share one softmax. It has no effect
            on a sigmoid loss, which classifies each query independently.
    """

    def __init__(
        self,
        loss_existence: ConfigType,
        loss_box: ConfigType | Sequence[ConfigType],
        joint_softmax: bool,
    ) -> None:
        super().__init__()
        self.loss_existence = MODELS.build(loss_existence)
        box_configs = [loss_box] if isinstance(loss_box, dict) else loss_box
        self.box_losses = nn.ModuleList(map(MODELS.build, box_configs))
        self.joint_softmax = joint_softmax and not _uses_sigmoid(self.loss_existence)

    def compute_box_loss(
        self, boxes: Tensor, gt_boxes: Tensor, weights: Tensor, targets: Targets
    ) -> Tensor:
        """Compute the loss of cxcywh `boxes` (..., 4). `gt_boxes` and `weights` are broadcast."""
        pred = bbox_cxcywh_to_xyxy(boxes).reshape(-1, 4)
        target = bbox_cxcywh_to_xyxy(gt_boxes.expand_as(boxes)).reshape(-1, 4)
        weight = weights[..., None].expand_as(boxes).float().reshape(-1, 4)
        box_count = targets.box_count
        losses = [loss(pred, target, weight, avg_factor=box_count) for loss in self.box_losses]
        return torch.stack(losses).sum()

    def compute_existence_loss(
        self, logits: Tensor, assignment: Assignment, targets: Targets
    ) -> Tensor:
        """Compute the loss of the presence `logits` (S, N, Q)."""
        if not self.joint_softmax:
            weights = assignment.weight * ~assignment.is_spared
            return self._compute_binary_loss(logits, assignment.is_positive, weights, targets)
        # One softmax per query and one for "none". A positive competes with the negatives and
        # "none", but not with other positives. The "none" row counts only for an absent target.
        num_queries = logits.shape[2]
        labels = torch.arange(num_queries + 1, device=logits.device)
        negative_mask = ~(assignment.is_positive | assignment.is_spared)[:, None]
        softmax_mask = negative_mask | (labels[:, None] == labels[:num_queries])
        row_logits = torch.where(softmax_mask, logits[:, :, None], MASKED_LOGIT)
        row_mask = torch.cat([assignment.is_positive, ~targets.present[:, None]], 1)
        weights = row_mask / row_mask.sum(1, keepdim=True).clamp(min=1)
        return apply_classification_loss(
            self.loss_existence, row_logits, labels, weights, targets.expression_count
        )

    def compute_noise_loss(self, logits: Tensor, targets: Targets) -> Tensor:
        """Label the `logits` (S, N, Q) of the mixture embedding's noise half as absent."""
        is_positive = torch.zeros_like(logits, dtype=torch.bool)
        weights = ~is_positive / logits.shape[2]
        return self._compute_binary_loss(logits, is_positive, weights, targets)

    def _compute_binary_loss(
        self, logits: Tensor, is_positive: Tensor, weights: Tensor, targets: Targets
    ) -> Tensor:
        labels = (~is_positive).long()
        return apply_classification_loss(
            self.loss_existence, logits[..., None], labels, weights, targets.expression_count
        )


def apply_classification_loss(
    loss: nn.Module,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    avg_factor: Tensor,
    *,
    has_background: bool = True,
) -> Tensor:
    """Call a softmax or sigmoid loss of MMDetection on `logits` (..., C).

    `labels` and `weights` are broadcast to the leading dimensions. With `has_background`, label C
    is the background class, whose logit is 0.
    """
    num_classes = logits.shape[-1]
    labels, weights = (tensor.expand(logits.shape[:-1]).flatten() for tensor in (labels, weights))
    logits, weights = logits.flatten(0, -2).clamp(min=MASKED_LOGIT), weights.float()
    if _uses_sigmoid(loss):
        # One-hot, because class indices make `FocalLoss` call an MMCV CUDA extension.
        labels = (labels[:, None] == torch.arange(num_classes, device=labels.device)).float()
        weights = weights[:, None].expand_as(labels)
    elif has_background:
        logits = F.pad(logits, (0, 1))
    return loss(logits, labels, weights, avg_factor=avg_factor)


def _uses_sigmoid(loss: nn.Module) -> bool:
    return getattr(loss, 'use_sigmoid', False)
