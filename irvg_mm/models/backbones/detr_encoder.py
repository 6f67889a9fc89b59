"""The paper's image tower (a backbone, a projection and DETR's encoder), and DETR's decoder."""

import re
from pathlib import Path
from typing import Any, override

import torch
from mmdet.registry import MODELS
from mmengine.logging import print_log
from torch import Tensor, nn

from irvg_mm.models.backbones.backbone_encoder import BackboneImageEncoder
from irvg_mm.models.layers.transformer import (
    Attention,
    FeedForward,
    build_box_head,
    gather_rows,
    init_xavier_weights,
)
from irvg_mm.models.utils.tower import IMAGENET_MEAN, IMAGENET_STD, PixelColorClassifier
from irvg_mm.models.utils.weights import (
    StateDict,
    load_pretrained_state,
    locate_weights,
    read_state_dict,
)
from irvg_mm.structures import (
    DETR_REGION_FEATURE_NAMES,
    DetrRegionFeatures,
    PaddedImages,
    Regions,
    VisualMap,
)

_HF_RESNET_STAGE = r'^backbone\.encoder\.stages\.(\d+)\.layers\.(\d+)\.'
# From the original and the Hugging Face keys to the tower's, applied in order.
_KEY_RENAMES = (
    (r'^(module\.)?(model\.)?', ''),
    (r'^backbone\.(0\.body|conv_encoder\.model|model)\.', 'backbone.'),
    (r'^input_proj(ection)?\.', 'projection.'),
    (r'^(transformer\.)?encoder\.layers\.', 'layers.'),
    (r'\.(mlp\.|ffn\.)?(?:fc|linear)([12])\.', r'.ffn.fc\2.'),
    (r'\.o_proj\.', '.out_proj.'),
    (r'\.self_attn_layer_norm\.', '.norm1.'),
    # The decoder and its heads, which only a tower with `num_objects` keeps.
    (r'^(transformer\.)?decoder\.(layer)?norm\.', 'detector.norm.'),
    (r'^(transformer\.)?decoder\.', 'detector.'),
    (r'^(query_embed|query_position_embeddings)\.weight', 'detector.queries'),
    (r'^(class_embed|class_labels_classifier)\.', 'detector.classifier.'),
    (r'^bbox_(embed|predictor)\.layers\.(\d)', lambda match: f'detector.box.{2 * int(match[2])}'),
    (r'\.(multihead|encoder)_attn\.', '.cross_attn.'),
    (r'(?<=^detector\.layers\.\d\.)norm2(?=\.)', 'cross_norm'),
    (r'\.encoder_attn_layer_norm\.', '.cross_norm.'),
    (r'\.(norm3|final_layer_norm)\.', '.norm2.'),
    # transformers' own ResNet, which DETR models without timm use.
    (r'^backbone\.embedder\.embedder\.convolution', 'backbone.conv1'),
    (r'^backbone\.embedder\.embedder\.normalization', 'backbone.bn1'),
    (_HF_RESNET_STAGE, lambda match: f'backbone.layer{int(match[1]) + 1}.{match[2]}.'),
    (r'\.layer\.(\d)\.convolution', lambda match: f'.conv{int(match[1]) + 1}'),
    (r'\.layer\.(\d)\.normalization', lambda match: f'.bn{int(match[1]) + 1}'),
    (r'\.shortcut\.convolution', '.downsample.0'),
    (r'\.shortcut\.normalization', '.downsample.1'),
)

_NUM_QUERIES = 100
_NUM_CATEGORY_IDS = 91  # the classifier has one output per COCO id, and one for "no object"
_UNUSED_CATEGORY_IDS = {0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
# (cx, cy, half width, half height) in a box that spans [-1, 1]: its center, torso and legs.
COLOR_REGIONS = ((0.0, 0.0, 0.7, 0.7), (0.0, -0.3, 0.55, 0.3), (0.0, 0.45, 0.55, 0.3))
_COLOR_GRID_SIZE = 12  # samples along each axis of a color region
_MAX_COORDINATE = 0.999  # below 1, so that a sample's pixel index stays inside the image


class _EncoderLayer(nn.Module):
    def __init__(self, embed_dims: int, num_heads: int, hidden_dims: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = Attention(embed_dims, num_heads, dropout)
        self.dropout = nn.Dropout(dropout)
        self.norm1 = nn.LayerNorm(embed_dims)
        self.ffn = FeedForward(embed_dims, hidden_dims, dropout)
        self.norm2 = nn.LayerNorm(embed_dims)

    @override
    def forward(self, features: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        query = features + positions
        attended = self.self_attn(query, query, features, padding)
        return self.norm2(self.ffn(self.norm1(features + self.dropout(attended))))


@MODELS.register_module()
class DetrImageEncoder(BackboneImageEncoder):
    """A `BackboneImageEncoder`, whose arguments it also takes, followed by DETR's encoder.

    Args:
        pretrained: DETR's weights, as a hub name, a directory or a file. It is required, so that
            random initialization is always explicit: with None, the backbone uses its `init_cfg`.
        backbone: An MMDetection backbone. Without a neck, only its last output is used.
        num_layers: The number of encoder layers, and of decoder layers.
        num_heads: The number of attention heads.
        hidden_dims: The hidden size of the feed-forward layers.
        dropout: The dropout probability.
        add_positions: Add a coordinate embedding, which a tower without DETR's weights needs.
        num_objects: Also run DETR's decoder, and keep this many detections for `DetrQueries`.
    """

    uses_all_stages = False

    def __init__(
        self,
        *,
        pretrained: str | None,
        backbone: dict[str, Any],
        neck: dict[str, Any] | list[dict[str, Any]] | None = None,
        level: int | None = None,
        in_channels: int | None = None,
        embed_dims: int = 256,
        num_layers: int = 6,
        num_heads: int = 8,
        hidden_dims: int = 2048,
        dropout: float = 0.1,
        add_positions: bool = False,
        num_objects: int = 0,
        fold_norms: bool = True,
    ) -> None:
        super().__init__(
            backbone=backbone,
            neck=neck,
            level=level,
            embed_dims=embed_dims,
            add_positions=add_positions,
            in_channels=in_channels,
        )
        self.pretrained = pretrained
        self.requires_own_normalization = bool(num_objects)
        self.extra_feature_names = DETR_REGION_FEATURE_NAMES if num_objects else ()
        self.layers = nn.ModuleList(
            _EncoderLayer(embed_dims, num_heads, hidden_dims, dropout) for _ in range(num_layers)
        )
        init_xavier_weights(self.layers)
        layer_options = (embed_dims, num_layers, num_heads, hidden_dims, dropout)
        self.detector = DetrDetector(num_objects, *layer_options) if num_objects else None

    @property
    @override
    def pretrained_parts(self) -> tuple[str, ...]:
        return super().pretrained_parts if self.pretrained is None else ('',)

    @override
    def init_weights(self) -> None:
        if self.pretrained is None:
            super().init_weights()
            print_log('image tower: no DETR weights (pretrained=None)', logger='current')
        else:
            state_dict = self.read_pretrained(locate_weights(self.pretrained))
            load_pretrained_state(self, state_dict, self.pretrained, 'image tower')

    def read_pretrained(self, path: Path) -> StateDict:
        """Return the tensors of an original or Hugging Face DETR file under this tower's keys."""
        prefixes: tuple[str, ...] = ('backbone.', 'projection.', 'layers.')
        if self.detector is not None:
            prefixes += ('detector.',)
        state_dict = {}
        for key, tensor in read_state_dict(path).items():
            for pattern, replacement in _KEY_RENAMES:
                key = re.sub(pattern, replacement, key)
            if not key.startswith(prefixes) or key.endswith('num_batches_tracked'):
                continue
            layer_prefix, is_fused, parameter_name = key.partition('in_proj_')
            if is_fused:  # nn.MultiheadAttention stores the three projections as one tensor
                for name, chunk in zip('qkv', tensor.chunk(3), strict=True):
                    state_dict[f'{layer_prefix}{name}_proj.{parameter_name}'] = chunk
            else:
                state_dict[key] = tensor
        return state_dict

    @override
    def forward(self, pixels: Tensor, sizes: Tensor) -> VisualMap:
        features, positions, padding, extent, _ = super().forward(pixels, sizes)
        for layer in self.layers:
            features = layer(features, positions, padding)
        features = features.masked_fill(padding.flatten(1)[..., None], 0)
        visual_map = VisualMap(features, positions, padding, extent)
        if self.detector is None:
            return visual_map
        regions = self.detector(visual_map, PaddedImages(pixels, sizes))
        return VisualMap(features, positions, padding, extent, regions)


class _DecoderLayer(nn.Module):
    def __init__(self, embed_dims: int, num_heads: int, hidden_dims: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = Attention(embed_dims, num_heads, dropout)
        self.cross_attn = Attention(embed_dims, num_heads, dropout)
        self.ffn = FeedForward(embed_dims, hidden_dims, dropout)
        self.norm1, self.cross_norm, self.norm2 = (nn.LayerNorm(embed_dims) for _ in range(3))

    def forward(self, features: Tensor, query_positions: Tensor, visual_map: VisualMap) -> Tensor:
        """Update the object queries `features`, which like `query_positions` are (B, 100, C)."""
        queries = features + query_positions
        features = self.norm1(features + self.self_attn(queries, queries, features))
        queries, keys = features + query_positions, visual_map.features + visual_map.positions
        attended = self.cross_attn(queries, keys, visual_map.features, visual_map.padding)
        return self.norm2(self.ffn(self.cross_norm(features + attended)))


class DetrDetector(nn.Module):
    """DETR's decoder and heads. Returns the top detections, with `DetrRegionFeatures`.

    Args:
        num_objects: The number of detections to keep.
        embed_dims: The number of channels.
        num_layers: The number of decoder layers.
        num_heads: The number of attention heads.
        hidden_dims: The hidden size of the feed-forward networks.
        dropout: The dropout probability.
    """

    category_ids: Tensor
    color_regions: Tensor

    def __init__(
        self,
        num_objects: int,
        embed_dims: int,
        num_layers: int,
        num_heads: int,
        hidden_dims: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.num_objects = num_objects
        self.queries = nn.Parameter(torch.randn(_NUM_QUERIES, embed_dims))
        self.layers = nn.ModuleList(
            _DecoderLayer(embed_dims, num_heads, hidden_dims, dropout) for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(embed_dims)
        # Both heads are detached, and DistributedDataParallel must not expect their gradients.
        self.classifier = nn.Linear(embed_dims, _NUM_CATEGORY_IDS + 1).requires_grad_(False)
        self.box = build_box_head(embed_dims).requires_grad_(False)
        self.color_classifier = PixelColorClassifier(IMAGENET_MEAN, IMAGENET_STD)
        category_ids = sorted(set(range(_NUM_CATEGORY_IDS)) - _UNUSED_CATEGORY_IDS)
        self.register_buffer('category_ids', torch.tensor(category_ids), persistent=False)
        self.register_buffer('color_regions', torch.tensor(COLOR_REGIONS), persistent=False)

    def forward(self, visual_map: VisualMap, images: PaddedImages) -> Regions:
        """Decode the encoder output `visual_map`, and measure each box's colors in `images`."""
        query_positions = self.queries.expand(visual_map.features.shape[0], -1, -1)
        features = torch.zeros_like(query_positions)
        for layer in self.layers:
            features = layer(features, query_positions, visual_map)
        with torch.autocast(features.device.type, enabled=False):
            features = self.norm(features.float())
            probs = self.classifier(features.detach()).softmax(2).index_select(2, self.category_ids)
            indices = probs.amax(2).topk(self.num_objects).indices
            features = gather_rows(features, indices)
            boxes = self.box(features.detach()).sigmoid()
            colors = self._measure_colors(images, boxes)
        return Regions(features, boxes, DetrRegionFeatures(gather_rows(probs, indices), colors))

    def _measure_colors(self, images: PaddedImages, boxes: Tensor) -> Tensor:
        """Return color fractions (B, K, regions, colors), which DETR's features barely encode."""
        steps = torch.linspace(-1, 1, _COLOR_GRID_SIZE, device=boxes.device)
        centers, half_sizes = self.color_regions[:, None].split(2, 2)
        offsets = (centers + half_sizes * torch.cartesian_prod(steps, steps)).flatten(0, 1)
        points = boxes[:, :, None, :2] + boxes[:, :, None, 2:] / 2 * offsets
        points = points.clamp(0.0, _MAX_COORDINATE)
        x, y = (points * images.sizes[:, None, None]).long().flatten(1, 2).unbind(2)
        pixels = images.pixels.permute(0, 2, 3, 1).flatten(1, 2)
        one_hot = self.color_classifier(gather_rows(pixels, y * images.pixels.shape[3] + x))
        return one_hot.unflatten(1, (boxes.shape[1], len(COLOR_REGIONS), -1)).mean(3)
