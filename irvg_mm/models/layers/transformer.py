"""Attention, feed-forward layers and token selection."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.structures import TextFeatures


class Attention(nn.Module):
    """Multi-head attention on PyTorch's fused kernels.

    Args:
        embed_dims: The number of query and output channels.
        num_heads: The number of heads, which must divide `embed_dims`.
        dropout: The dropout probability of the attention weights.
        kv_dims: The number of key and value channels; by default `embed_dims`.
    """

    def __init__(
        self, embed_dims: int, num_heads: int, dropout: float, kv_dims: int | None = None
    ) -> None:
        super().__init__()
        if embed_dims % num_heads:
            raise InputError(f'{embed_dims} channels do not divide into {num_heads} heads')
        self.num_heads = num_heads
        self.dropout = dropout
        self.q_proj = nn.Linear(embed_dims, embed_dims)
        self.k_proj = nn.Linear(kv_dims or embed_dims, embed_dims)
        self.v_proj = nn.Linear(kv_dims or embed_dims, embed_dims)
        self.out_proj = nn.Linear(embed_dims, embed_dims)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None = None
    ) -> Tensor:
        """Attend with (batch, length, channels) inputs. `padding` is True for keys to ignore."""
        output = F.scaled_dot_product_attention(
            self._split_heads(self.q_proj(query)),
            self._split_heads(self.k_proj(key)),
            self._split_heads(self.v_proj(value)),
            attn_mask=None if padding is None else ~padding.flatten(1)[:, None, None],
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.out_proj(output.transpose(1, 2).flatten(2))

    def _split_heads(self, features: Tensor) -> Tensor:
        return features.unflatten(2, (self.num_heads, -1)).transpose(1, 2)


class FeedForward(nn.Module):
    """A two-layer ReLU MLP with a residual connection."""

    def __init__(self, dims: int, hidden_dims: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dims, hidden_dims)
        self.fc2 = nn.Linear(hidden_dims, dims)
        self.dropout = nn.Dropout(dropout)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return features + self.dropout(self.fc2(self.dropout(self.fc1(features).relu())))


class TextAttentionPooling(nn.Module):
    """Pools tokens (N, L, `text_dims`) into (N, 1, `embed_dims`) with multi-head attention pooling.

    Query features are multiplied by the result, an interaction that attention learns only slowly.
    """

    def __init__(self, text_dims: int, embed_dims: int, num_heads: int = 4) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(text_dims)
        self.attention_scorer = nn.Linear(text_dims, num_heads, bias=False)
        self.projection = nn.Linear(num_heads * text_dims, embed_dims)

    @override
    def forward(self, text_features: TextFeatures) -> Tensor:
        features = self.norm(text_features.features)
        logits = self.attention_scorer(features)
        weights = logits.masked_fill(text_features.padding[..., None], -torch.inf).softmax(1)
        return self.projection((weights.transpose(1, 2) @ features).flatten(1))[:, None]


def build_box_head(dims: int) -> nn.Sequential:
    """Build DETR's three-layer MLP from `dims` channels to the logits of a cxcywh box."""
    return nn.Sequential(
        nn.Linear(dims, dims), nn.ReLU(), nn.Linear(dims, dims), nn.ReLU(), nn.Linear(dims, 4)
    )


def init_xavier_weights(module: nn.Module) -> None:
    """Give every linear and convolutional layer in `module` Xavier weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Gather (B, Q, C) from `values` (B, K, C) at `index` (B, Q).

    `take_along_dim` is equivalent, but would make the shapes of an exported graph static.
    """
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[2]))
