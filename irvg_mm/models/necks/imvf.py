"""Iterative multi-level vision-language fusion (section 3.2 and Figure 4 of the paper)."""

from collections.abc import Callable
from functools import reduce

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from irvg_mm.errors import InputError
from irvg_mm.models.layers.transformer import (
    Attention,
    FeedForward,
    gather_rows,
    init_xavier_weights,
)
from irvg_mm.structures import Fusion, TextFeatures, VisualMap

_MERGE_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    'max': torch.maximum,
    'sum': torch.add,
    'product': torch.mul,
}


class MTFE(FeedForward):
    """Multi-level textual feature enhancement: computes a text level from the previous one."""

    def __init__(self, text_dims: int, dropout: float) -> None:
        super().__init__(text_dims, text_dims, dropout)


class FusionStage(nn.Module):
    """Cross-attention from image to text, followed by text-guided self-attention."""

    def __init__(self, embed_dims: int, text_dims: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.text_attention = Attention(embed_dims, num_heads, dropout, text_dims)
        self.context_attention = Attention(embed_dims, num_heads, dropout)
        self.norm = nn.LayerNorm(embed_dims)

    def forward(self, visual_map: VisualMap, text_features: TextFeatures) -> Tensor:
        """Compute F_m = F_v + F_g + F_c (N, H * W, C). `guided` is F_g and `context` is F_c."""
        features, positions = visual_map.features, visual_map.positions
        tokens, token_padding = text_features
        guided = self.text_attention(features + positions, tokens, tokens, token_padding)
        query = guided + positions
        context = self.context_attention(query, query, features, visual_map.padding)
        return self.norm(features + guided + context)


@MODELS.register_module()
class IMVF(nn.Module):
    """Fuses each expression into the feature map of its image.

    Args:
        embed_dims: The number of visual channels.
        text_dims: The number of text channels.
        num_stages: The number of fusion stages, each with its own text level.
        num_heads: The number of attention heads.
        dropout: The dropout probability.
        merge: How the stages' outputs are combined: 'max', 'sum' or 'product'.
    """

    computes_unpadded_only = True  # on a CPU; the benchmark baseline disables it

    def __init__(
        self,
        *,
        embed_dims: int,
        text_dims: int,
        num_stages: int = 4,
        num_heads: int = 8,
        dropout: float = 0.1,
        merge: str = 'max',
    ) -> None:
        super().__init__()
        if merge not in _MERGE_FUNCTIONS:
            raise InputError(f'merge is {merge!r}; it must be one of {", ".join(_MERGE_FUNCTIONS)}')
        self.merge = merge
        self.enhancers = nn.ModuleList(MTFE(text_dims, dropout) for _ in range(num_stages))
        self.stages = nn.ModuleList(
            FusionStage(embed_dims, text_dims, num_heads, dropout) for _ in range(num_stages)
        )
        init_xavier_weights(self)

    def forward(self, visual_map: VisualMap, text_features: TextFeatures) -> Fusion:
        """Fuse `visual_map` (N, H * W, C) with `text_features` (N, L, text_dims)."""
        padding = visual_map.padding.flatten(1)
        if (cell_indices := self._find_unpadded_cells(padding)) is not None:
            visual_map = visual_map._replace(
                features=gather_rows(visual_map.features, cell_indices),
                positions=gather_rows(visual_map.positions, cell_indices),
                padding=padding.gather(1, cell_indices)[:, None],
            )
        stage_outputs, text_levels = [], []
        for enhancer, stage in zip(self.enhancers, self.stages, strict=True):
            text_features = text_features._replace(features=enhancer(text_features.features))
            visual_map = visual_map._replace(features=stage(visual_map, text_features))
            text_levels.append(text_features.features)
            stage_outputs.append(visual_map.features)
        fused = reduce(_MERGE_FUNCTIONS[self.merge], stage_outputs)
        if cell_indices is not None:
            full_grid = fused.new_zeros(*padding.shape, fused.shape[2])
            fused = full_grid.scatter(1, cell_indices[..., None].expand_as(fused), fused)
        # Zeroing the padding keeps the output independent of the rest of the batch.
        return Fusion(fused.masked_fill(padding[..., None], 0), text_levels)

    def _find_unpadded_cells(self, padding: Tensor) -> Tensor | None:
        """Return the indices (N, max unpadded count) of the cells to compute, or None for all."""
        # Counting would synchronize a GPU, and give a compiled graph dynamic shapes.
        if not self.computes_unpadded_only or not padding.is_cpu or torch.compiler.is_compiling():
            return None
        cell_count = max((~padding).sum(1).tolist())
        if cell_count == padding.shape[1]:
            return None
        return padding.argsort(dim=1, stable=True)[:, :cell_count]
