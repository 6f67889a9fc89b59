"""Queries from DETR's detections, with hand-crafted class, rank, color and neighbor features."""

from collections.abc import Sequence
from typing import override

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.language.categories import COCO_CATEGORIES
from irvg_mm.models.backbones.detr_encoder import COLOR_REGIONS
from irvg_mm.models.layers.geometry import (
    NUM_RANK_FEATURES,
    compute_iof,
    compute_iou,
    compute_rank_features,
    compute_weighted_mean,
)
from irvg_mm.models.layers.transformer import TextAttentionPooling
from irvg_mm.models.query_generators.query_source import QuerySource
from irvg_mm.models.utils.tower import ImageTower, TextTower
from irvg_mm.structures import (
    DETR_REGION_FEATURE_NAMES,
    Candidates,
    DetrRegionFeatures,
    TextFeatures,
    VisualMap,
)
from irvg_mm.utils.colors import COLOR_NAMES

_SIMILARITY_SCALE = 20.0
_SIMILARITY_THRESHOLD = 0.4  # initially, a word below this cosine with every name matches none
_GATE_EPSILON = 0.01

# Class, rank, color and neighbor features.
_NUM_FEATURES = 4 + NUM_RANK_FEATURES + (3 * len(COLOR_REGIONS) + 1) + 6
_DUPLICATE_IOU_THRESHOLD = 0.9
_PROXIMITY_DECAY = 5  # per unit of normalized center distance
_DIRECTION_SMOOTHING = 0.05
# These scale the features to about unit variance.
_CLASS_LOGIT_STD, _COLOR_GAIN, _NEIGHBOR_GAIN, _DIRECTION_GAIN = 3, 3, 2, 4


class _NameMatcher(nn.Module):
    """Classifies an expression into `names` by embedding similarity, so "puppy" matches "dog".

    Each of `num_roles`, such as the subject and its neighbor, has its own attention over tokens.
    """

    name_embeddings: Tensor  # the embedding of each name, followed by their mean

    def __init__(self, names: Sequence[str], word_dims: int, num_roles: int) -> None:
        super().__init__()
        self.names = list(names)
        self.register_buffer('name_embeddings', torch.zeros(len(names) + 1, word_dims))
        self.norm = nn.LayerNorm(word_dims)
        self.residual_classifier = nn.Linear(word_dims, len(names) + 1)
        self.attention_scorer = nn.Linear(word_dims, num_roles)
        nn.init.zeros_(self.residual_classifier.weight)

    @torch.no_grad()
    def embed_names(self, tower: TextTower) -> None:
        encodings = tower.tokenizer.encode_batch(self.names)
        device = self.name_embeddings.device
        tokens = torch.tensor([encoding.ids for encoding in encodings], device=device)
        padding = tokens.new_tensor([encoding.attention_mask for encoding in encodings]) == 0
        special_mask = tokens.new_tensor([encoding.special_tokens_mask for encoding in encodings])
        word_mask = special_mask[..., None] == 0
        was_training = tower.training
        features = tower.eval()(tokens, padding).features
        tower.train(was_training)
        embeddings = (features * word_mask).sum(1) / word_mask.sum(1)
        self.name_embeddings.copy_(torch.cat([embeddings, embeddings.mean(0, keepdim=True)]))

    def forward(self, text_features: TextFeatures) -> Tensor:
        """Return probabilities (N, roles, names). The remaining probability is "no match"."""
        embeddings, mean = self.name_embeddings[:-1], self.name_embeddings[-1]
        features, padding = text_features
        cosines = F.normalize(features - mean, dim=2) @ F.normalize(embeddings - mean).T
        normalized = self.norm(features)
        logits = F.pad(_SIMILARITY_SCALE * (cosines - _SIMILARITY_THRESHOLD), (0, 1))
        probs = (logits + self.residual_classifier(normalized)).float().softmax(2)[..., :-1]
        match_log_probs = (probs.sum(2, keepdim=True) + _GATE_EPSILON).log()
        gates = self.attention_scorer(normalized) + match_log_probs
        weights = gates.masked_fill(padding[..., None], -torch.inf).softmax(1)
        return (weights.transpose(1, 2) @ probs).float()


@MODELS.register_module()
class DetrQueries(QuerySource):
    """Generates one query per detection of a `DetrImageEncoder` with `num_objects`.

    The features are hand-crafted, so that a few hundred images suffice to learn their weights.

    Args:
        embed_dims: The number of channels of a query.
        word_dims: The number of channels of the text tower.
        object_dims: The number of channels of the image tower.
        dropout: The dropout probability of the detections' appearance features.
    """

    def __init__(
        self, *, embed_dims: int, word_dims: int, object_dims: int = 256, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.category_matcher = _NameMatcher(COCO_CATEGORIES, word_dims, num_roles=2)
        self.color_matcher = _NameMatcher(COLOR_NAMES, word_dims, num_roles=1)
        self.appearance_projection = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(object_dims, embed_dims)
        )
        self.feature_mlp = nn.Sequential(
            nn.Linear(_NUM_FEATURES, embed_dims), nn.GELU(), nn.Linear(embed_dims, embed_dims)
        )
        self.text_gate = TextAttentionPooling(word_dims, embed_dims)
        self.norm = nn.LayerNorm(embed_dims)

    @override
    def check_image_tower(self, image_tower: ImageTower) -> None:
        if image_tower.extra_feature_names != DETR_REGION_FEATURE_NAMES:
            raise InputError('DetrQueries needs model.image_encoder.num_objects, such as 24')

    @override
    def init_from_text_tower(self, text_tower: TextTower) -> None:
        for matcher in (self.category_matcher, self.color_matcher):
            matcher.embed_names(text_tower)

    @override
    def forward(self, fused_map: VisualMap, text_features: TextFeatures) -> Candidates:
        regions = fused_map.regions
        assert regions is not None
        class_probs, color_fractions = DetrRegionFeatures(*regions.extra_features)
        text_classes = self.category_matcher(text_features)
        text_colors = self.color_matcher(text_features)[:, 0]
        with torch.autocast(text_classes.device.type, enabled=False):
            subject_probs, neighbor_probs = (class_probs @ text_classes.transpose(1, 2)).unbind(2)
            class_logits = (subject_probs + 1e-3).log()
            scaled_logits, confidences = class_logits / _CLASS_LOGIT_STD, class_probs.amax(2)
            features = [
                torch.stack([subject_probs, scaled_logits, neighbor_probs, confidences], 2),
                compute_rank_features(regions.boxes, subject_probs.detach()),
                _compute_color_features(color_fractions, text_colors, subject_probs.detach()),
                _compute_neighbor_features(regions.boxes, neighbor_probs),
            ]
        embeddings = self.feature_mlp(torch.cat(features, 2))
        gated = embeddings * self.text_gate(text_features)
        queries = self.norm(self.appearance_projection(regions.features) + embeddings + gated)
        logits = class_logits + gated.sum(2).float() / gated.shape[2] ** 0.5
        queries = queries + fused_map.sample_positions(regions.boxes)
        return Candidates(queries, regions.boxes, logits)


def _compute_color_features(
    color_fractions: Tensor, text_colors: Tensor, subject_probs: Tensor
) -> Tensor:
    """Measure the text's color in each box, also relative to the other instances of the subject."""
    color_scores = ((color_fractions * text_colors[:, None, None]).sum(3) + 1e-3).sqrt()
    mean = compute_weighted_mean(color_scores, subject_probs)
    maximum = (color_scores * subject_probs[..., None]).amax(1, keepdim=True)
    has_color = text_colors.sum(1)[:, None, None].expand(-1, color_scores.shape[1], 1)
    features = [color_scores, color_scores - mean, color_scores - maximum, has_color]
    return _COLOR_GAIN * torch.cat(features, 2)


def _compute_neighbor_features(boxes: Tensor, neighbor_probs: Tensor) -> Tensor:
    """Locate the second object that the text mentions, relative to each of `boxes`."""
    boxes_xyxy = bbox_cxcywh_to_xyxy(boxes)
    pairs = boxes_xyxy[:, :, None], boxes_xyxy[:, None]
    weights = neighbor_probs[:, None] * (compute_iou(*pairs) < _DUPLICATE_IOU_THRESHOLD)
    iofs = compute_iof(*pairs)
    offsets = boxes[:, None, :, :2] - boxes[:, :, None, :2]
    proximity = weights * (-_PROXIMITY_DECAY * offsets.norm(dim=3)).exp()
    direction = (proximity[..., None] * offsets).sum(2)
    direction = direction / (proximity.sum(2, keepdim=True) + _DIRECTION_SMOOTHING)
    maxima = torch.stack([weights, proximity, weights * iofs, weights * iofs.mT], 3).amax(2)
    return torch.cat([_NEIGHBOR_GAIN * maxima, _DIRECTION_GAIN * direction], 2)
