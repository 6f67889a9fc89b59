"""A two-stage detection head for custom classes, on OWL-ViT regions and a dense feature map."""

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.structures import DenseRegionFeatures, Detections, Regions

_STATISTICS_BATCH_COUNT = 200  # the running statistics are frozen from this batch on
_STATISTICS_STRIDE = 7  # they use every seventh position
_ROI_DROPOUT = 0.1
_OUTPUT_INIT_SCALE = 0.1
_BOX_DELTA_SCALE = 0.2
_MAX_LOG_SIZE_DELTA = 3.0
_BOX_JITTER_STD = 0.05  # as a fraction of the box size
_MIN_ZERO_SHOT_LOGIT, _ZERO_SHOT_OFFSET = -10, 5
_INITIAL_ZERO_SHOT_WEIGHTS = (0.5, 0.3)  # of the class's own logit, and the maximum over classes
_CLASS_PRIOR_LOGIT = -4.5
_FIRST_STAGE_LOGIT_WEIGHT = 0.5  # in the logits of the second stage


class RunningNorm(nn.Module):
    """Normalizes the `num_channels` of (B, K, C) by running statistics, also during training.

    Batch statistics would remove what the few images of a batch share, which may be their class.
    `dropout` drops whole channels per image, since neighboring positions are redundant.
    """

    running_moments: Tensor  # (2, C), the mean and the mean square
    batch_count: Tensor  # the number of batches tracked

    def __init__(self, num_channels: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        moments = torch.stack([torch.zeros(num_channels), torch.ones(num_channels)])
        self.register_buffer('running_moments', moments)
        self.register_buffer('batch_count', torch.zeros(()))

    def forward(self, features: Tensor) -> Tensor:
        """Update the statistics in training mode, and normalize `features` (B, K, C)."""
        if self.training:
            samples = features[:, ::_STATISTICS_STRIDE].flatten(0, 1)
            momentum = (self.batch_count.add_(1) < _STATISTICS_BATCH_COUNT) / self.batch_count
            moments = torch.stack([samples.mean(0), samples.square().mean(0)])
            self.running_moments.lerp_(moments, momentum)
        mean, mean_square = self.running_moments
        scale = (mean_square - mean.square()).clamp(min=1e-6).rsqrt().expand_as(features[:, :1])
        scale = F.dropout(scale, self.dropout, self.training)
        return torch.addcmul(-mean * scale, features, scale)


class _RoIHead(nn.Module):
    """Classifies and refines boxes from a grid of samples that covers `span` of each box's size."""

    grid: Tensor

    def __init__(
        self, num_classes: int, embed_dims: int, dense_dims: int, grid_size: int, span: float
    ) -> None:
        super().__init__()
        offsets = torch.linspace(-span / 2, span / 2, grid_size)
        self.register_buffer('grid', torch.cartesian_prod(offsets, offsets), persistent=False)
        self.roi_projection = nn.Linear(grid_size * grid_size * dense_dims + 4, embed_dims)
        self.prediction_head = nn.Linear(embed_dims, 4 + num_classes)
        self.prediction_head.weight.data.mul_(_OUTPUT_INIT_SCALE)
        self.prediction_head.bias.data.zero_()

    def forward(self, dense_map: Tensor, boxes: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        """Refine cxcywh `boxes` (B, K, 4) and their `features` from `dense_map` (B, C, H, W).

        Returns the new features (B, K, embed_dims), residual class logits and the new boxes.
        """
        centers, sizes = boxes[..., :2], boxes[..., 2:].clamp(min=1e-4)
        points = 2 * (centers[:, :, None] + self.grid * sizes[:, :, None]) - 1
        roi_features = F.grid_sample(dense_map, points, align_corners=False).permute(0, 2, 3, 1)
        inputs = torch.cat([roi_features.flatten(2), centers - 0.5, sizes.log() / 2 + 1], 2)
        features = features + self.roi_projection(inputs)
        hidden = F.dropout(F.gelu(features), _ROI_DROPOUT, self.training)
        deltas, logits = self.prediction_head(hidden).tensor_split([4], 2)
        return features, logits, _apply_box_deltas(boxes, _BOX_DELTA_SCALE * deltas)


class ClassFinder(nn.Module):
    """A cascade of two RoI heads. The first scores all regions, the second the top-k.

    It starts from OWL-ViT's zero-shot logits of the class names, which helps with few images.

    Args:
        num_classes: The number of classes.
        region_dims: The number of channels of OWL-ViT's region embeddings.
        dense_dims: The number of channels of the dense feature map.
        width: The hidden size of the RoI heads.
        detail_width: The number of channels that the dense feature map is projected to.
        shortlist: The number of proposals of the second stage.
        dropout: The channel dropout probability of both inputs.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        region_dims: int,
        dense_dims: int,
        width: int = 128,
        detail_width: int = 64,
        shortlist: int = 96,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.num_proposals = shortlist
        self.region_projection, self.dense_projection = (
            nn.Sequential(RunningNorm(in_dims, dropout), nn.Linear(in_dims, out_dims))
            for in_dims, out_dims in ((region_dims, width), (dense_dims, detail_width))
        )
        self.context_block = nn.Sequential(
            nn.Conv2d(detail_width, detail_width, 5, padding=2, groups=detail_width),
            nn.GroupNorm(1, detail_width),
            nn.Conv2d(detail_width, detail_width, 1),
            nn.GELU(),
            nn.Conv2d(detail_width, detail_width, 1),
        )
        self.zero_shot_projection = nn.Linear(num_classes + 1, width)
        self.zero_shot_weights = nn.Parameter(torch.tensor(_INITIAL_ZERO_SHOT_WEIGHTS))
        self.first_roi_head = _RoIHead(num_classes, width, detail_width, grid_size=2, span=0.4)
        self.second_roi_head = _RoIHead(num_classes, width, detail_width, grid_size=4, span=0.9)

    def forward(self, regions: Regions, class_embeddings: Tensor) -> tuple[Detections, Detections]:
        """Detect classes in `regions` (B, K), given OWL-ViT's `class_embeddings` (classes, C).

        Returns the K detections of the first stage, and the `shortlist` of the second.
        """
        logit_params, dense_features = DenseRegionFeatures.from_regions(regions)
        map_size = round(dense_features.shape[1] ** 0.5)
        dense_map = self.dense_projection(dense_features).mT.unflatten(2, (map_size, -1))
        dense_map = dense_map + self.context_block(dense_map)
        shift, scale = logit_params.split(1, 2)
        zero_shot_logits = (regions.features @ class_embeddings.T + shift) * scale
        zero_shot_logits = zero_shot_logits.clamp(min=_MIN_ZERO_SHOT_LOGIT) + _ZERO_SHOT_OFFSET
        objectness = zero_shot_logits.amax(2, keepdim=True)
        zero_shot_features = torch.cat([zero_shot_logits, objectness], 2) / 2
        features = self.region_projection(regions.features)
        features = features + self.zero_shot_projection(zero_shot_features)
        features, logits, boxes = self.first_roi_head(dense_map, regions.boxes, features)
        class_weight, objectness_weight = self.zero_shot_weights
        logits = logits + class_weight * zero_shot_logits + objectness_weight * objectness
        logits = logits + _CLASS_PRIOR_LOGIT
        first_stage = Detections(logits, *map(bbox_cxcywh_to_xyxy, (boxes, regions.boxes)))

        indices = logits.amax(2).topk(min(self.num_proposals, logits.shape[1])).indices
        proposals = gather_rows(boxes, indices).detach()
        if self.training:
            proposals = _apply_box_deltas(proposals, _BOX_JITTER_STD * torch.randn_like(proposals))
        _, residuals, boxes = self.second_roi_head(
            dense_map, proposals, gather_rows(features, indices)
        )
        logits = residuals + _FIRST_STAGE_LOGIT_WEIGHT * gather_rows(logits, indices).detach()
        return first_stage, Detections(logits, *map(bbox_cxcywh_to_xyxy, (boxes, proposals)))


def _apply_box_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply R-CNN `deltas` (dx, dy, dw, dh) to cxcywh `boxes`."""
    centers, sizes = boxes[..., :2], boxes[..., 2:]
    scales = deltas[..., 2:].clamp(-_MAX_LOG_SIZE_DELTA, _MAX_LOG_SIZE_DELTA).exp()
    return torch.cat([centers + deltas[..., :2] * sizes, sizes * scales], 2)
