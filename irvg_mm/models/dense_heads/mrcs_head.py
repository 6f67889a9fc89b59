"""Masked reference based centerpoint supervision, MRCS (section 3.1 and Figure 3 of the paper)."""

import torch
from mmdet.registry import MODELS
from mmdet.utils import ConfigType
from torch import Tensor, nn

from irvg_mm.models.layers.transformer import Attention, init_xavier_weights
from irvg_mm.models.losses.criterion import apply_classification_loss
from irvg_mm.structures import (
    Heatmaps,
    HeatmapTextIndices,
    Targets,
    TextFeatures,
    VisualMap,
    compute_center_cell_indices,
)


@MODELS.register_module()
class MRCSHead(nn.Module):
    """An auxiliary head that locates the target's center from the text and its masked copies.

    The `MaskReferences` transform generates the variants. All texts share the same weights.

    Args:
        embed_dims: The number of channels of the visual map.
        text_dims: The number of channels of the text features.
        loss_centerpoint: The config of a classification loss over the cells.
        num_heads: The number of attention heads.
        dropout: The attention dropout probability.
    """

    def __init__(
        self,
        *,
        embed_dims: int,
        text_dims: int,
        loss_centerpoint: ConfigType,
        num_heads: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.text_attention = Attention(embed_dims, num_heads, dropout, text_dims)
        self.context_attention = Attention(embed_dims, num_heads, dropout)
        self.convolutions = nn.Sequential(
            nn.Conv2d(embed_dims, embed_dims, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(embed_dims, 1, 1, bias=False),  # the softmax over cells ignores a bias
        )
        self.loss_centerpoint = MODELS.build(loss_centerpoint)
        init_xavier_weights(self)

    def forward(
        self, visual_map: VisualMap, text_features: TextFeatures, indices: HeatmapTextIndices
    ) -> Heatmaps:
        """Predict a heatmap per text of `indices`, and max-pool those of each expression.

        `visual_map` has N rows and `text_features` has T. An expression without a text
        in `indices` gets a uniform heatmap.
        """
        text_indices, expression_indices = indices
        logits = self._predict_logits(
            visual_map.select(expression_indices), text_features.select(text_indices)
        )
        scatter_index = expression_indices[:, None, None].expand_as(logits)
        pooled = logits.new_zeros(visual_map.padding.shape)
        pooled = pooled.scatter_reduce(0, scatter_index, logits, 'amax', include_self=False)
        return Heatmaps(pooled.masked_fill(visual_map.padding, -torch.inf), visual_map.extent)

    def loss(self, heatmaps: Heatmaps, targets: Targets) -> dict[str, Tensor]:
        """Classify the center cell of each box of `targets` among the cells of `heatmaps`."""
        grid_width = heatmaps.logits.shape[2]
        labels = compute_center_cell_indices(targets.boxes, heatmaps.extent, grid_width)
        logits = heatmaps.logits.flatten(1)[:, None].expand(-1, labels.shape[1], -1)
        weights, avg_factor = targets.valid_mask, targets.box_count
        loss = apply_classification_loss(
            self.loss_centerpoint, logits, labels, weights, avg_factor, has_background=False
        )
        return {'loss_centerpoint': loss}

    def _predict_logits(self, visual_map: VisualMap, text_features: TextFeatures) -> Tensor:
        features, positions = visual_map.features, visual_map.positions
        tokens, padding = text_features
        features = features + self.text_attention(features + positions, tokens, tokens, padding)
        keys = features + positions
        features = features + self.context_attention(keys, keys, features, visual_map.padding)
        grid = features.unflatten(1, visual_map.padding.shape[1:]).permute(0, 3, 1, 2)
        grid = grid.masked_fill(visual_map.padding[:, None], 0)
        return self.convolutions(grid).squeeze(1).float()
