"""Image and text features, before and after fusion."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

# The `extra_feature_names` of `DetrRegionFeatures` and `OpenRegionFeatures`, which exports use too.
DETR_REGION_FEATURE_NAMES = ('classes', 'colours')
OPEN_REGION_FEATURE_NAMES = ('calibration', 'descriptions', 'colours')


class Regions(NamedTuple):
    """The K text-independent region proposals of each image.

    `extra_features` is specific to the image tower. Caches and ONNX graphs pass it on by position,
    and the tower declares its entries in `extra_feature_names`.
    """

    features: Tensor  # (B, K, tower channels)
    boxes: Tensor  # (B, K, 4)
    extra_features: tuple[Tensor, ...] = ()  # each (B, ...)


class DetrRegionFeatures(NamedTuple):
    """The `extra_features` of `DetrImageEncoder`."""

    class_probs: Tensor  # (B, K, 80); the remaining probability is "no object"
    color_fractions: Tensor  # (B, K, color regions, colors)


class OpenRegionFeatures(NamedTuple):
    """The `extra_features` of `OpenRegionEncoder`."""

    logit_params: Tensor  # (B, K, 2), shift and scale: an OWL-ViT logit is (cosine + shift) * scale
    siglip_embeddings: Tensor  # (B, K + cells + 1, C), of each region, each cell and the image
    color_fractions: Tensor  # (B, K, colors)

    @staticmethod
    def from_regions(regions: Regions) -> 'OpenRegionFeatures':
        """Skip the dense features of `regions`, which a tower with a `detailer` appends."""
        logit_params, siglip_embeddings, color_fractions, *_ = regions.extra_features
        return OpenRegionFeatures(logit_params, siglip_embeddings, color_fractions)


class DenseRegionFeatures(NamedTuple):
    """The `extra_features` of an `OpenRegionEncoder` with a `detailer` that `ClassFinder` uses."""

    logit_params: Tensor  # (B, K, 2), as in `OpenRegionFeatures`
    dense_features: Tensor  # (B, cells, C), the square feature map of the `detailer`

    @staticmethod
    def from_regions(regions: Regions) -> 'DenseRegionFeatures':
        """Skip the SigLIP and color features of `regions`, which training does not compute."""
        logit_params, *_, dense_features = regions.extra_features
        return DenseRegionFeatures(logit_params, dense_features)


class VisualMap(NamedTuple):
    """The output of the image tower, F_v in the paper. A cell is one position of the grid."""

    features: Tensor  # (B, H * W, C)
    positions: Tensor  # (B, H * W, C), sine positional encoding
    padding: Tensor  # (B, H, W)
    extent: Tensor  # (B, 2), width and height of the unpadded image in cells, not rounded
    regions: Regions | None = None

    def select(self, index: Tensor) -> 'VisualMap':
        """Index the batch dimension of every tensor with `index`."""
        return self.from_tensors([tensor.index_select(0, index) for tensor in self.to_tensors()])

    def to_tensors(self) -> list[Tensor]:
        """Flatten the fields, including those of `regions`, in the order of the ONNX outputs."""
        tensors = [self.features, self.positions, self.padding, self.extent]
        if self.regions is not None:
            tensors += [self.regions.features, self.regions.boxes, *self.regions.extra_features]
        return tensors

    @staticmethod
    def from_tensors(tensors: Sequence[Tensor]) -> 'VisualMap':
        """Invert `to_tensors`."""
        features, positions, padding, extent, *region_tensors = tensors
        if not region_tensors:
            return VisualMap(features, positions, padding, extent)
        region_features, boxes, *extra_features = region_tensors
        regions = Regions(region_features, boxes, tuple(extra_features))
        return VisualMap(features, positions, padding, extent, regions)

    @staticmethod
    def concatenate(maps: Sequence['VisualMap']) -> 'VisualMap':
        """Concatenate `maps` along the batch dimension."""
        fields = zip(*(visual_map.to_tensors() for visual_map in maps), strict=True)
        return VisualMap.from_tensors([torch.cat(tensors) for tensors in fields])

    def with_features(self, features: Tensor) -> 'VisualMap':
        """Return a copy with other `features`. PyTorch 2.11 cannot compile `_replace` outputs."""
        return VisualMap(features, self.positions, self.padding, self.extent, self.regions)

    def pad_to_square(self) -> 'VisualMap':
        """Pad the grid at the bottom or the right, so that all `ImageBuckets` share one shape."""
        height, width = self.padding.shape[1:]
        size = cast(int, torch.sym_max(height, width))
        margins = (0, size - width, 0, size - height)
        features, positions = (
            F.pad(tensor.unflatten(1, (height, width)), (0, 0, *margins)).flatten(1, 2)
            for tensor in (self.features, self.positions)
        )
        padding = F.pad(self.padding, margins, value=True)
        return self._replace(features=features, positions=positions, padding=padding)

    def sample_positions(self, boxes: Tensor) -> Tensor:
        """Return the positional encoding (B, Q, C) at the center of each of `boxes` (B, Q, 4)."""
        indices = compute_center_cell_indices(boxes, self.extent, self.padding.shape[2])
        return self.positions.gather(1, indices[..., None].expand(-1, -1, self.positions.shape[2]))


def compute_center_cell_indices(boxes: Tensor, extent: Tensor, grid_width: int) -> Tensor:
    """Return the flat index (B, Q) of the cell at the center of each of `boxes` (B, Q, 4).

    `extent` (B, 2) is as in `VisualMap`, and `grid_width` is W.
    """
    extent = extent[:, None]
    column, row = torch.minimum(boxes[..., :2] * extent, extent.ceil() - 1).long().unbind(-1)
    return row * grid_width + column


class TextFeatures(NamedTuple):
    """The output of the text tower, F_l in the paper."""

    features: Tensor  # (T, L, text channels)
    padding: Tensor  # (T, L)

    def select(self, index: Tensor) -> 'TextFeatures':
        """Index the batch dimension with `index`."""
        return TextFeatures(*(tensor.index_select(0, index) for tensor in self))


class OpenWordFeatures(NamedTuple):
    """The parts that `OpenWordEncoder` concatenates along the channels of `TextFeatures`."""

    unigram_embeddings: Tensor  # (..., OWL-ViT channels), of the token's word
    bigram_embeddings: Tensor  # (..., OWL-ViT channels), of the previous word and this one
    siglip_embeddings: Tensor  # (..., SigLIP channels), of the token's word
    word_end_flags: Tensor  # (..., 1), 1 on the last token of a word, else 0

    def pack(self) -> Tensor:
        """Concatenate the fields along the channels."""
        return torch.cat([*self], -1)

    @staticmethod
    def unpack(features: Tensor, owlvit_dims: int) -> 'OpenWordFeatures':
        """Split the channels of `features`, given the size of an OWL-ViT embedding."""
        boundaries = [owlvit_dims, 2 * owlvit_dims, features.shape[-1] - 1]
        return OpenWordFeatures(*features.tensor_split(boundaries, -1))


class Fusion(NamedTuple):
    """The output of a neck. Decoder stages beyond the last text level reuse that level."""

    fused_map: Tensor  # (N, H * W, C)
    text_levels: list[Tensor]  # each (N, L, text channels)


class Heatmaps(NamedTuple):
    """The output of MRCS, in float32."""

    logits: Tensor  # (N, H, W), -inf on padding
    extent: Tensor  # (N, 2), as in `VisualMap`
