"""The head that predicts the additional boxes of an expression with multiple targets."""

from collections.abc import Sequence

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.models.layers.geometry import compute_iou
from irvg_mm.models.layers.transformer import TextAttentionPooling
from irvg_mm.models.task_modules.nms import apply_fast_nms
from irvg_mm.structures import Assignment, Candidates, PluralLogits, Targets, TextFeatures

_NMS_IOU_THRESHOLD = 0.45


class PluralHead(nn.Module):
    """Classifies whether an expression is plural, and which queries are among its targets.

    Plurality depends on the text alone, so "the dog" gets one box on an image with three dogs.

    Args:
        embed_dims: The number of channels of a query.
        word_dims: The number of channels of the text tower.
        singular_weight: The weight of singular expressions in the membership loss.

    Attributes:
        trained_on_multiple: Positive once a training batch has had multiple targets. Until then,
            the head predicts no additional boxes.
    """

    trained_on_multiple: Tensor

    def __init__(self, embed_dims: int, word_dims: int, singular_weight: float = 1.0) -> None:
        super().__init__()
        self.singular_weight = singular_weight
        self.plural_classifier = TextAttentionPooling(word_dims, 1)
        self.member_classifier = nn.Sequential(
            nn.Linear(embed_dims, embed_dims), nn.ReLU(), nn.Linear(embed_dims, 1)
        )
        self.register_buffer('trained_on_multiple', torch.zeros(()))

    def forward(
        self, queries: Tensor, text_features: TextFeatures, candidates: Sequence[Candidates]
    ) -> PluralLogits:
        """Classify N texts and their `queries` (S, N, Q, C), with `candidates` of each source."""
        text_features = TextFeatures(text_features.features.float(), text_features.padding)
        plural_logits = self.plural_classifier(text_features)[:, 0, 0]
        initial_logits = [
            torch.zeros_like(group.logits) if group.member_logits is None else group.member_logits
            for group in candidates
        ]
        member_logits = self.member_classifier(queries)[..., 0] + torch.cat(initial_logits, 1)
        return PluralLogits(plural_logits, member_logits)

    def loss(
        self, logits: PluralLogits, assignment: Assignment, targets: Targets
    ) -> dict[str, Tensor]:
        """Compute the plural and membership losses. Absent targets have neither label."""
        self.trained_on_multiple.masked_fill_(targets.any_multiple, 1)

        def compute_bce(inputs: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
            labels = labels.float().expand_as(inputs)
            losses = F.binary_cross_entropy_with_logits(inputs, labels, reduction='none')
            return (losses * weights).sum() / targets.expression_count

        is_plural = (targets.valid_mask.sum(1) > 1) | targets.is_plural
        valid_mask = targets.present[:, None] & ~assignment.is_spared
        member_weights = torch.where(is_plural, 1.0, self.singular_weight)[:, None] * valid_mask
        return {
            'loss_plural': compute_bce(logits.plural, is_plural, targets.present),
            'loss_member': compute_bce(logits.member, assignment.is_positive, member_weights),
        }

    def predict(self, logits: PluralLogits, boxes: Tensor, presence_logits: Tensor) -> Tensor:
        """Return the probability (N, Q) that a query is an additional target, or 0 if rejected.

        The cxcywh `boxes` (N, Q, 4) and `presence_logits` (N, Q) are from the last stage.
        """
        query_indices = torch.arange(presence_logits.shape[1], device=presence_logits.device)
        is_best = query_indices == presence_logits.argmax(1, keepdim=True)
        is_member = is_best | (logits.member[-1] > 0)
        boxes_xyxy = bbox_cxcywh_to_xyxy(boxes)
        overlap_mask = compute_iou(boxes_xyxy[:, :, None], boxes_xyxy[:, None]) > _NMS_IOU_THRESHOLD
        keep_mask = apply_fast_nms(presence_logits, overlap_mask & is_member[:, None])
        is_plural = (logits.plural > 0) & (self.trained_on_multiple > 0)
        return logits.member[-1].sigmoid() * (is_member & ~is_best & keep_mask & is_plural[:, None])
