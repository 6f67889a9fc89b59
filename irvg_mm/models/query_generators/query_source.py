"""The base class of query generators, the learned queries of the paper, and heatmap peaks."""

from typing import NamedTuple, override

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.models.layers.geometry import compute_cell_centers
from irvg_mm.models.layers.transformer import TextAttentionPooling, gather_rows
from irvg_mm.models.losses.criterion import MASKED_LOGIT, Criterion
from irvg_mm.models.utils.tower import ImageTower, TextTower
from irvg_mm.structures import (
    Candidates,
    Targets,
    TextFeatures,
    VisualMap,
    compute_center_cell_indices,
)

_PEAK_LOSS_WEIGHT = 5.0  # that of the paper's centerpoint loss
_CENTER_PRIOR_LOGIT = -4  # initially, all cells together are about as likely as "none"
_SIZE_PRIOR_LOGIT = -1


class QuerySource(nn.Module):
    """The base class of query generators: `source(fused_map, text_features) -> Candidates`.

    `fused_map` is the neck's `VisualMap` and `text_features` is the text tower's output, both
    with one row per expression. The decoder passes their channel counts to the constructor, as
    `embed_dims` and `word_dims`.

    Attributes:
        has_reference_boxes: Whether the queries start from boxes that the decoder should refine.
        assigner: The type of the decoder's default assigner.
        needs_edited_tokens: Whether `loss` uses `targets.edited_token_mask`.
    """

    has_reference_boxes = True
    assigner = 'OneToOneAssigner'
    needs_edited_tokens = False

    @property
    def name(self) -> str:
        """The prefix of this source's recall in the training log."""
        return type(self).__name__.removesuffix('Queries').lower()

    def check_image_tower(self, image_tower: ImageTower) -> None:
        """Raise an `InputError` if `image_tower` lacks an output that this source needs."""

    def init_from_text_tower(self, text_tower: TextTower) -> None:
        """Initialize weights from the pretrained `text_tower`, before training from scratch."""

    def loss(
        self, candidates: Candidates, targets: Targets, criterion: Criterion
    ) -> dict[str, Tensor]:
        """Return auxiliary losses on this source's `candidates`, with keys that start "loss"."""
        return {}


@MODELS.register_module()
class LearnedQueries(QuerySource):
    """The paper's queries: `num_queries` learned embeddings that do not depend on the input."""

    has_reference_boxes = False
    assigner = 'AllQueriesAssigner'

    def __init__(self, *, embed_dims: int, word_dims: int, num_queries: int = 10) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(torch.randn(num_queries, embed_dims))

    @override
    def forward(self, fused_map: VisualMap, text_features: TextFeatures) -> Candidates:
        features = self.embeddings.expand(text_features.padding.shape[0], -1, -1)
        # Zero box logits and presence logits leave the prediction to the decoder.
        logits = features.new_zeros(features.shape[:2])
        return Candidates(features, logits[..., None].expand(-1, -1, 4).sigmoid(), logits)


class _DensePredictions(NamedTuple):
    logits: Tensor  # (N, H, W), relative to a logit of 0 for "none"; `MASKED_LOGIT` on padding
    boxes: Tensor  # (N, H * W, 4)
    extent: Tensor  # (N, 2), as in `VisualMap`


@MODELS.register_module()
class PeakQueries(QuerySource):
    """Predicts a center logit and a box for each cell, and selects the top `num_queries` cells."""

    name = 'peaks'

    def __init__(self, *, embed_dims: int, word_dims: int, num_queries: int = 4) -> None:
        super().__init__()
        self.num_queries = num_queries
        self.hidden_layer = nn.Sequential(nn.Linear(embed_dims, embed_dims), nn.ReLU())
        self.text_gate = TextAttentionPooling(word_dims, embed_dims)
        self.prediction_head = nn.Linear(embed_dims, 5)  # center logit, offset and size
        self.box_embedding = nn.Linear(4, embed_dims)

    @override
    def forward(self, fused_map: VisualMap, text_features: TextFeatures) -> Candidates:
        features = fused_map.features * (1 + self.text_gate(text_features))
        hidden, grid_shape = self.hidden_layer(features), fused_map.padding.shape[1:]
        with torch.autocast(hidden.device.type, enabled=False):
            outputs = self.prediction_head(hidden.float())
            logits, offsets, size_logits = outputs.split([1, 2, 2], dim=2)
            logits = logits[..., 0] + _CENTER_PRIOR_LOGIT
            logits = logits.masked_fill(fused_map.padding.flatten(1), MASKED_LOGIT)
            centers = compute_cell_centers(fused_map.extent, *grid_shape)
            centers = (centers + offsets.tanh() / fused_map.extent[:, None]).clamp(0, 1)
            boxes = torch.cat([centers, (size_logits + _SIZE_PRIOR_LOGIT).sigmoid()], dim=2)
        top_logits, indices = logits.topk(min(self.num_queries, logits.shape[1]))
        top_boxes = gather_rows(boxes.detach(), indices)
        queries = gather_rows(features + fused_map.positions, indices)
        queries = queries + self.box_embedding(top_boxes)
        auxiliary = _DensePredictions(logits.unflatten(1, grid_shape), boxes, fused_map.extent)
        return Candidates(queries, top_boxes, top_logits, auxiliary)

    @override
    def loss(
        self, candidates: Candidates, targets: Targets, criterion: Criterion
    ) -> dict[str, Tensor]:
        """Regress the box at each center cell, and classify that cell against non-center cells.

        With `criterion.joint_softmax`, the softmax also includes "none".
        """
        grid_logits, cell_boxes, extent = candidates.auxiliary
        logits, valid_mask = grid_logits.flatten(1), targets.valid_mask
        labels = compute_center_cell_indices(targets.boxes, extent, grid_logits.shape[2])
        cell_indices = torch.arange(logits.shape[1], device=logits.device)
        center_mask = ((labels[..., None] == cell_indices) & valid_mask[..., None]).any(1)
        negative_logits = logits.masked_fill(center_mask, MASKED_LOGIT)
        log_negatives = F.pad(negative_logits, (0, int(criterion.joint_softmax))).logsumexp(1)
        target_losses = F.softplus(log_negatives[:, None] - logits.gather(1, labels)) * valid_mask
        if criterion.joint_softmax:
            present_losses = target_losses.sum(1) / valid_mask.sum(1).clamp(min=1)
            losses = torch.where(targets.present, present_losses, log_negatives)
            peak_loss = losses.sum() / targets.expression_count
        else:
            peak_loss = target_losses.sum() / targets.box_count
        boxes = gather_rows(cell_boxes, labels)
        return {
            'loss_peak': _PEAK_LOSS_WEIGHT * peak_loss,
            'loss_peak_box': criterion.compute_box_loss(boxes, targets.boxes, valid_mask, targets),
        }
