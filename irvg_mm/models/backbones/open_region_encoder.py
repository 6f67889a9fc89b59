"""The open-vocabulary image tower: OWL-ViT proposes regions, and SigLIP embeds each of them."""

from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any, override

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.backbones.transformers_encoder import TransformersImageEncoder
from irvg_mm.models.layers.geometry import compute_cell_coverage
from irvg_mm.models.utils.tower import PixelColorClassifier
from irvg_mm.models.utils.weights import StateDict, read_state_dict
from irvg_mm.structures import OPEN_REGION_FEATURE_NAMES, OpenRegionFeatures, Regions, VisualMap

_COLOR_SAMPLING_STRIDE = 4  # in pixels
_COLOR_POOL_SIZE = 4  # in sampled pixels
_COLOR_BOX_SCALE = 0.8  # the border of a box is mostly background
_BOX_BIAS_EPSILON = 1e-4  # as in OWL-ViT's compute_box_bias


class _SiglipRegionEncoder(TransformersImageEncoder):
    """Embeds any number of boxes with one SigLIP forward pass over the whole image."""

    display_name = 'region encoder'
    loads_heads = True

    def embed_boxes(self, pixels: Tensor, boxes_xyxy: Tensor) -> Tensor:
        """Return unit vectors (B, K + cells + 1, C) of each box, each cell and the whole image.

        This is SigLIP's attention pooling head, with uniform attention over each of the
        normalized `boxes_xyxy` (B, K, 4).
        """
        head, attention = self.model.head, self.model.head.attention
        value_weight, value_bias = (
            tensor[2 * self.embed_dims :]
            for tensor in (attention.in_proj_weight, attention.in_proj_bias)
        )
        cells = attention.out_proj(F.linear(self.encode_tokens(pixels), value_weight, value_bias))
        box_features = compute_cell_coverage(boxes_xyxy, self.grid_size) @ cells
        pooled = torch.cat([box_features, cells, cells.mean(1, keepdim=True)], 1)
        return F.normalize(pooled + head.mlp(head.layernorm(pooled)), dim=2)


class _InputConverter(nn.Module):
    """Resizes and renormalizes the input of the `source` tower for the `target` tower."""

    resize_matrix: Tensor
    color_affine: Tensor

    def __init__(self, source: TransformersImageEncoder, target: TransformersImageEncoder) -> None:
        super().__init__()
        # Resizing is a matrix product because not every ONNX runtime supports antialiasing.
        shape = target.input_size, source.input_size
        identity = torch.eye(source.input_size)[None, None]
        resize_matrix = F.interpolate(identity, shape, mode='bilinear', antialias=True)[0, 0]
        source_mean, source_std, target_mean, target_std = (
            torch.tensor(values)[:, None, None]
            for tower in (source, target)
            for values in (tower.pixel_mean, tower.pixel_std)
        )
        color_affine = torch.stack([source_std, source_mean - target_mean]) / target_std
        self.register_buffer('resize_matrix', resize_matrix, persistent=False)
        self.register_buffer('color_affine', color_affine, persistent=False)

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        scale, offset = self.color_affine
        return self.resize_matrix @ pixels @ self.resize_matrix.T * scale + offset


@MODELS.register_module()
class OpenRegionEncoder(TransformersImageEncoder):
    """A frozen tower that returns one region proposal for each OWL-ViT patch.

    A region's `features` are OWL-ViT's normalized class embedding. Its `extra_features` are
    OWL-ViT's logit shift and scale (B, K, 2), the SigLIP embeddings (B, K + cells + 1, C), the
    color histogram of the box (B, K, num_colors), and the map of `detailer` (B, cells, C), if any.

    Args:
        describer: The region encoder: the `TransformersImageEncoder` arguments of a SigLIP model.
        detailer: The dense encoder for `OwnClassesIRVG`: the arguments of a model such as DINOv2.
        query_dims: The size of OWL-ViT's text embeddings.
        **options: The `TransformersImageEncoder` arguments of an OWL-ViT model.
    """

    inner_towers = MappingProxyType(
        {'describer': _SiglipRegionEncoder, 'detailer': TransformersImageEncoder}
    )
    separate_modules = tuple(inner_towers)
    extra_feature_names: tuple[str, ...] = OPEN_REGION_FEATURE_NAMES
    loads_heads = True
    requires_own_normalization = True
    box_bias: Tensor

    def __init__(
        self,
        *,
        describer: dict[str, Any],
        detailer: dict[str, Any] | None = None,
        query_dims: int = 512,
        **options: Any,
    ) -> None:
        from transformers.models.owlvit import modeling_owlvit

        super().__init__(**options)
        self._inner_options = {'describer': describer}
        if detailer:
            self._inner_options['detailer'] = detailer
        self.describer = _SiglipRegionEncoder(**describer)
        self.detailer = TransformersImageEncoder(**detailer) if detailer else None
        if detailer:
            self.extra_feature_names += ('details',)
        self.input_converters = nn.ModuleDict(
            {name: _InputConverter(self, getattr(self, name)) for name in self._inner_options}
        )
        model_types = self.model.config.model_type, self.describer.model.config.model_type
        if model_types != ('owlvit_vision_model', 'siglip_vision_model'):
            raise InputError(f'OpenRegionEncoder needs an OWL-ViT and a SigLIP, not {model_types}')
        # These have the same names as in OWL-ViT's weights files.
        text_config = SimpleNamespace(hidden_size=query_dims)
        head_config = SimpleNamespace(vision_config=self.model.config, text_config=text_config)
        self.layer_norm = nn.LayerNorm(self.embed_dims)
        self.class_head = modeling_owlvit.OwlViTClassPredictionHead(head_config)
        self.box_head = modeling_owlvit.OwlViTBoxPredictionHead(head_config)
        self.color_classifier = PixelColorClassifier(self.pixel_mean, self.pixel_std)

        edges = torch.arange(1, self.grid_size + 1) / self.grid_size
        centers = torch.cartesian_prod(edges, edges).flip(1)
        anchors = F.pad(centers, (0, 2), value=1 / self.grid_size)
        box_bias = ((anchors + _BOX_BIAS_EPSILON) / (1 - anchors + _BOX_BIAS_EPSILON)).log()
        self.register_buffer('box_bias', box_bias, persistent=False)
        self.requires_grad_(False)

    @override
    def init_weights(self) -> None:
        super().init_weights()
        for name in self._inner_options:
            getattr(self, name).init_weights()

    @override
    def read_pretrained(self, path: Path) -> StateDict:
        prefixes = ('layer_norm.', 'class_head.', 'box_head.')
        state_dict = read_state_dict(path)
        heads = {key: tensor for key, tensor in state_dict.items() if key.startswith(prefixes)}
        return super().read_pretrained(path) | heads

    @override
    def self_contained_options(self) -> dict[str, Any]:
        return super().self_contained_options() | {
            name: dict(options) | getattr(self, name).self_contained_options()
            for name, options in self._inner_options.items()
        }

    @override
    @torch.no_grad()
    def forward(self, pixels: Tensor, sizes: Tensor) -> VisualMap:
        features, regions = self.propose_regions(pixels, sizes)
        with torch.autocast(pixels.device.type, enabled=False):
            colors = self._compute_color_histograms(pixels, regions.boxes)
        siglip_pixels = self.input_converters['describer'](pixels)
        embeddings = self.describer.embed_boxes(siglip_pixels, bbox_cxcywh_to_xyxy(regions.boxes))
        logit_params, *dense_features = regions.extra_features
        extra_features = OpenRegionFeatures(logit_params, embeddings.float(), colors)
        regions = Regions(regions.features, regions.boxes, (*extra_features, *dense_features))
        return self.build_visual_map(features, sizes, regions)

    def propose_regions(self, pixels: Tensor, sizes: Tensor) -> tuple[Tensor, Regions]:
        """Return OWL-ViT's features (B, K, C), and regions without SigLIP and color features."""
        tokens = self.encode_tokens(pixels)
        features = self.layer_norm(tokens[:, 1:] * tokens[:, :1])
        with torch.autocast(pixels.device.type, enabled=False):
            features = features.float()
            boxes = (self.box_head(features) + self.box_bias).sigmoid()
            # The class head's own forward needs the text, which is not known yet.
            class_embeddings = F.normalize(self.class_head.dense0(features), dim=2)
            shift = self.class_head.logit_shift(features)
            scale = F.elu(self.class_head.logit_scale(features)) + 1
        extra_features = [torch.cat([shift, scale], 2)]
        if self.detailer is not None:
            dense_map = self.detailer(self.input_converters['detailer'](pixels), sizes)
            extra_features.append(dense_map.features.float())
        return features, Regions(class_embeddings, boxes, tuple(extra_features))

    def _compute_color_histograms(self, pixels: Tensor, boxes: Tensor) -> Tensor:
        samples = slice(_COLOR_SAMPLING_STRIDE // 2, None, _COLOR_SAMPLING_STRIDE)
        one_hot = self.color_classifier(pixels[:, :, samples, samples].permute(0, 2, 3, 1))
        grid = F.avg_pool2d(one_hot.permute(0, 3, 1, 2), _COLOR_POOL_SIZE)
        inner_boxes = torch.cat([boxes[..., :2], _COLOR_BOX_SCALE * boxes[..., 2:]], 2)
        coverage = compute_cell_coverage(bbox_cxcywh_to_xyxy(inner_boxes), grid.shape[2])
        return coverage @ grid.flatten(2).mT


class RegionProposalEncoder(nn.Module):
    """Runs only `tower.propose_regions`, to train `OwnClassesIRVG`. Its map has no channels."""

    def __init__(self, tower: OpenRegionEncoder) -> None:
        super().__init__()
        self.tower = tower

    @override
    @torch.no_grad()
    def forward(self, pixels: Tensor, sizes: Tensor) -> VisualMap:
        features, regions = self.tower.propose_regions(pixels, sizes)
        visual_map = self.tower.build_visual_map(features[..., :0], sizes, regions)
        return visual_map._replace(positions=visual_map.features)
