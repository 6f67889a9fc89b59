"""The hand-crafted input features of `WordQueries`.

Shape notation: N expressions, L words, K regions, Q candidates. A cell is one position of SigLIP's
feature map. Changing the constants or the feature order changes the forward pass, which invalidates
existing checkpoints.
"""

from typing import NamedTuple

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.models.layers.geometry import (
    NUM_RANK_FEATURES,
    compute_cell_coverage,
    compute_iof,
    compute_iou,
    compute_rank_features,
    compute_weighted_mean,
)
from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.structures import OpenRegionFeatures, OpenWordFeatures, Regions, TextFeatures

NUM_MATCH_FEATURES = 39
NUM_POSITION_FEATURES = NUM_RANK_FEATURES + 4
NUM_REDUNDANCY_FEATURES = 13

_NUM_RELATIONS = 4  # x offset, y offset and both IoFs; see `_compute_context_weights`
_NUM_CONTRAST_WORDS = 12
_SYNONYM_COSINE = 0.85  # a more similar word is a synonym or inflection, not a contrast word
_CONTRAST_SHARPNESS = 8
_RARITY_WEIGHT, _RARITY_OFFSET = 0.02, 30  # the penalty is weight * log(frequency rank + offset)

# These map the scores of both models to a similar scale, on which 0 is a low similarity.
_OWLVIT_LOGIT_OFFSET = 5.0
_SIGLIP_SCALE = 30.0
_OWLVIT_LOGIT_STD, _OWLVIT_CENTERED_STD = 2, 3

# The inverse temperatures of log-sum-exp pooling, and the bounds that keep it finite.
_REGION_POOLING_SHARPNESS, _MAX_REGION_LOGIT = 1.5, 12
_CELL_POOLING_SHARPNESS, _MAX_CELL_EXPONENT = 2, 30
_GAP_DECAY = 15  # of a neighbor's weight, per unit of normalized distance
_DUPLICATE_IOU = 0.5  # the IoU at which a region no longer counts as a neighbor
_SUBJECT_MARGIN = 1.5  # the gap to the top score at which `subject_probs` is 0.5
_SCORE_SCALE = 4
_TARGET_MARGIN = 2  # the gap to the top logit at which `target_probs` is 0.5
_DISTINCT_IOF, _DISTINCT_SLOPE = 0.75, 2  # distinctness falls linearly to 0 at this IoF
_MAX_FEATURE_VALUE = 8


class WordFeatures(NamedTuple):
    """`OpenWordFeatures` indexed by word instead of by token."""

    unigrams: Tensor  # (N, L, OWL-ViT channels)
    bigrams: Tensor  # (N, L, OWL-ViT channels)
    siglip_embeddings: Tensor  # (N, L, SigLIP channels)
    padding: Tensor  # (N, L)
    word_to_token: Tensor  # (N, L, L), one-hot: the last token of each word


class ContrastEmbeddings(NamedTuple):
    """Word embeddings (N, L, C) minus the vocabulary mean, or minus the word's contrast words."""

    owlvit_centered: Tensor
    owlvit_contrast: Tensor
    siglip_centered: Tensor
    siglip_contrast: Tensor


class Similarities(NamedTuple):
    """The similarities of the words to the image. Each field concatenates two sets of L columns."""

    owlvit_logits: Tensor  # (N, K, 2L), of unigrams and bigrams
    siglip_regions: Tensor  # (N, K, 2L), of centered and contrast embeddings
    siglip_cells: Tensor  # (N, cells, 2L), likewise
    siglip_image: Tensor  # (N, 1, 2L), likewise


def gather_word_features(text_features: TextFeatures, owlvit_dims: int) -> WordFeatures:
    """Convert (N, L, C) from tokens to words: keep each word's last token, and pad at the end."""
    features, padding = text_features.features.float(), text_features.padding
    is_end = OpenWordFeatures.unpack(features, owlvit_dims).word_end_flags[..., 0] * ~padding
    word_numbers = torch.arange(1, is_end.shape[1] + 1, device=is_end.device)
    word_to_token = (is_end.cumsum(1)[:, None] == word_numbers[:, None]) * is_end[:, None]
    *embeddings, _ = OpenWordFeatures.unpack(word_to_token @ features, owlvit_dims)
    return WordFeatures._make([*embeddings, word_to_token.sum(2) == 0, word_to_token])


class ContrastVocabulary(nn.Module):
    """Frozen embeddings of the `num_words` most frequent words, for finding contrast words.

    A contrast word is a close alternative, such as "blue" for "red". Some words and regions are
    similar to everything, so a similarity is informative only relative to such alternatives.
    """

    mean: Tensor

    def __init__(self, num_words: int, owlvit_dims: int, siglip_dims: int) -> None:
        super().__init__()
        self.owlvit_embeddings = nn.Linear(owlvit_dims, num_words, bias=False)
        self.siglip_embeddings = nn.Linear(siglip_dims, num_words, bias=False)
        self.register_buffer('mean', torch.zeros(owlvit_dims + siglip_dims))
        self.num_words = num_words
        self.requires_grad_(False)

    def set_embeddings(self, features: Tensor) -> None:
        """Store the `OpenWordEncoder` `features` (num_words, C), sorted by descending frequency."""
        owlvit_dims = self.owlvit_embeddings.in_features
        owlvit_embeddings, _, siglip_embeddings, _ = OpenWordFeatures.unpack(features, owlvit_dims)
        self.mean.copy_(torch.cat([owlvit_embeddings, siglip_embeddings], 1).mean(0))
        self.owlvit_embeddings.weight.copy_(owlvit_embeddings - owlvit_embeddings.mean(0))
        self.siglip_embeddings.weight.copy_(siglip_embeddings - siglip_embeddings.mean(0))

    def forward(self, word_features: WordFeatures) -> ContrastEmbeddings:
        """Subtract from each word the vocabulary mean, or a weighted mean of its contrast words."""
        owlvit_mean, siglip_mean = self.mean.tensor_split([self.owlvit_embeddings.in_features])
        owlvit_embeddings = word_features.unigrams - owlvit_mean
        siglip_embeddings = word_features.siglip_embeddings - siglip_mean
        owlvit_cosines = _compute_cosines(self.owlvit_embeddings, owlvit_embeddings)
        cosines = (owlvit_cosines + _compute_cosines(self.siglip_embeddings, siglip_embeddings)) / 2
        frequency_ranks = torch.arange(self.num_words, device=owlvit_embeddings.device)
        rarity = _RARITY_WEIGHT * (frequency_ranks + _RARITY_OFFSET).log()
        scores = cosines.masked_fill(cosines > _SYNONYM_COSINE, -1) - rarity
        top_scores, indices = scores.topk(_NUM_CONTRAST_WORDS)
        weights = (_CONTRAST_SHARPNESS * top_scores).softmax(2)[:, :, None]
        owlvit_negative, siglip_negative = (
            (weights @ F.embedding(indices, layer.weight))[:, :, 0]
            for layer in (self.owlvit_embeddings, self.siglip_embeddings)
        )
        return ContrastEmbeddings(
            owlvit_embeddings,
            owlvit_embeddings - owlvit_negative,
            siglip_embeddings,
            siglip_embeddings - siglip_negative,
        )


def _compute_cosines(vocabulary: nn.Linear, vectors: Tensor) -> Tensor:
    return vocabulary(F.normalize(vectors, dim=2)) / vocabulary.weight.norm(dim=1).clamp(min=1e-6)


def compute_similarities(
    regions: Regions, word_features: WordFeatures, contrast_embeddings: ContrastEmbeddings
) -> Similarities:
    """Compare every word with all `regions`, all SigLIP cells and the whole image."""
    logit_params, siglip_embeddings, _ = OpenRegionFeatures.from_regions(regions)
    shift, scale = logit_params.split(1, 2)
    cosines = regions.features @ torch.cat([word_features.unigrams, word_features.bigrams], 1).mT
    siglip_words = torch.cat(
        [contrast_embeddings.siglip_centered, contrast_embeddings.siglip_contrast], 1
    )
    siglip_scores = _SIGLIP_SCALE * (siglip_embeddings @ siglip_words.mT)
    return Similarities(
        (cosines + shift) * scale + _OWLVIT_LOGIT_OFFSET,
        *siglip_scores.tensor_split([cosines.shape[1], -1], 1),
    )


def compute_position_features(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Describe the spatial rank and the score rank of cxcywh `boxes` (N, Q, 4) with `scores`.

    Returns (N, Q, NUM_POSITION_FEATURES), and the probability (N, Q) of being of the subject class.
    """
    margins = scores - scores.amax(1, keepdim=True)
    subject_probs = (margins + _SUBJECT_MARGIN).sigmoid()
    log_count = subject_probs.sum(1, keepdim=True).log().expand_as(scores)
    score_features = torch.stack([margins, scores / _SCORE_SCALE - 1, subject_probs, log_count], 2)
    rank_features = compute_rank_features(boxes, subject_probs)
    return torch.cat([rank_features, score_features / 2], 2), subject_probs


def compute_match_features(
    *,
    regions: Regions,
    indices: Tensor,
    subject_probs: Tensor,
    similarities: Similarities,
    contrast_embeddings: ContrastEmbeddings,
    color_scores: Tensor,
    head_noun_attention: Tensor,
    padding: Tensor,
) -> Tensor:
    """Score each word against each candidate, the regions inside and beside it, and the image.

    Args:
        regions: All K regions.
        indices: (N, Q), the region of each candidate.
        subject_probs: (N, Q), the probability that a candidate is of the subject class.
        similarities: The output of `compute_similarities`.
        contrast_embeddings: The output of `ContrastVocabulary`.
        color_scores: (N, K, L), the score of each word's color in each region.
        head_noun_attention: (N, L, L), from a modifier ("red") to its head noun ("shirt").
        padding: (N, L), the word padding mask.

    Returns:
        (N, Q, L, NUM_MATCH_FEATURES).
    """
    num_words, num_candidates = padding.shape[1], indices.shape[1]
    is_last_word = F.pad(padding, (0, 1), value=True)[:, None, 1:]
    regions_xyxy = bbox_cxcywh_to_xyxy(regions.boxes)
    boxes_xyxy = gather_rows(regions_xyxy, indices)
    inside_weights, beside_weights, relations = _compute_context_weights(regions_xyxy, boxes_xyxy)

    def split_columns(values: Tensor) -> tuple[Tensor, ...]:
        """Split (N, Q or 1, 2L) into two tensors of (N, Q, L)."""
        return values.expand(-1, num_candidates, -1).unflatten(2, (2, -1)).unbind(2)

    def split_ngrams(logits: Tensor) -> list[Tensor]:
        """Split (N, Q, 2L) into the logits of each word, its left bigram and its right bigram."""
        unigram, left_bigram = split_columns(logits / _OWLVIT_LOGIT_STD)
        right_bigram = torch.where(is_last_word, left_bigram, F.pad(left_bigram, (0, 1))[..., 1:])
        return [unigram, left_bigram, right_bigram]

    # OWL-ViT: the candidate's own logits, and log-sum-exp pooling over the other regions.
    logits = similarities.owlvit_logits
    odds = (_REGION_POOLING_SHARPNESS * logits.clamp(-_MAX_REGION_LOGIT, _MAX_REGION_LOGIT)).exp()
    owlvit_inside, owlvit_beside, owlvit_image = (
        split_ngrams((total + 1e-8).log() / _REGION_POOLING_SHARPNESS)
        for total in (inside_weights @ odds, beside_weights @ odds, odds.sum(1, keepdim=True))
    )
    scale = gather_rows(OpenRegionFeatures.from_regions(regions).logit_params, indices)[..., 1:]
    embeddings = [
        contrast_embeddings.owlvit_centered / _OWLVIT_CENTERED_STD,
        contrast_embeddings.owlvit_contrast,
    ]
    cosines = gather_rows(regions.features, indices) @ torch.cat(embeddings, 1).mT
    owlvit_centered, owlvit_contrast = split_columns(cosines * scale)

    # Attribute binding: each word's scores on the inner regions that match its head noun.
    unigram_odds = odds[..., :num_words]
    head_noun_odds = unigram_odds @ head_noun_attention.mT
    head_noun_contrast, head_noun_color, head_noun_logit = (
        (inside_weights @ (head_noun_odds * values)) / (inside_weights @ head_noun_odds + 1e-6)
        for values in (
            similarities.siglip_regions[..., num_words:],
            color_scores,
            logits[..., :num_words] / _OWLVIT_LOGIT_STD,
        )
    )
    # The mean offset and overlap of the neighbors that match each word.
    neighbor_geometry = (relations @ unigram_odds).unflatten(1, (_NUM_RELATIONS, num_candidates))
    neighbor_geometry = neighbor_geometry / (beside_weights @ unigram_odds + 1e-6)[:, None]

    # SigLIP: the candidate's own scores, and log-mean-exp pooling over the cells.
    siglip_scores = gather_rows(similarities.siglip_regions, indices)
    siglip_centered, siglip_contrast = split_columns(siglip_scores)
    cell_exponents = _CELL_POOLING_SHARPNESS * similarities.siglip_cells
    cell_odds = cell_exponents.clamp(max=_MAX_CELL_EXPONENT).exp()
    coverage = compute_cell_coverage(boxes_xyxy, round(cell_odds.shape[1] ** 0.5))
    siglip_inside, siglip_all_cells = (
        split_columns((mean + 1e-9).log() / _CELL_POOLING_SHARPNESS)
        for mean in (coverage @ cell_odds, cell_odds.mean(1, keepdim=True))
    )

    # These features are also given relative to their mean over the instances of the subject.
    candidate_features = [
        *split_ngrams(gather_rows(logits, indices)),
        *owlvit_inside[1:],
        *(siglip_contrast, owlvit_contrast, gather_rows(color_scores, indices)),
        *(head_noun_contrast, head_noun_color),
    ]
    context_features = [
        *(owlvit_inside[0], *owlvit_beside, *owlvit_image, owlvit_centered),
        *(siglip_centered, *siglip_inside, *siglip_all_cells),
        *(split_columns(similarities.siglip_image)[0], head_noun_logit),
        *neighbor_geometry.unbind(1),
    ]
    absolute = torch.stack(candidate_features, 3)
    mean = compute_weighted_mean(absolute.flatten(2), subject_probs)
    relative = absolute - mean.unflatten(2, (-1, len(candidate_features)))
    features = torch.cat([absolute, relative, torch.stack(context_features, 3)], 3)
    return features.clamp(-_MAX_FEATURE_VALUE, _MAX_FEATURE_VALUE)


@torch.no_grad()
def _compute_context_weights(regions_xyxy: Tensor, boxes_xyxy: Tensor) -> tuple[Tensor, ...]:
    """Return the weights (N, Q, K) of regions inside and beside each box, and relations (N, 4Q, K).

    The relations are the x offset, the y offset and both IoFs, multiplied by `beside_weights`.
    """
    x1, y1, x2, y2 = regions_xyxy.permute(2, 0, 1).contiguous()[:, :, None].unbind(0)
    left, top, right, bottom = boxes_xyxy.permute(2, 0, 1)[..., None].unbind(0)
    overlap_x = torch.minimum(right, x2) - torch.maximum(left, x1)
    overlap_y = torch.minimum(bottom, y2) - torch.maximum(top, y1)
    intersection = overlap_x.relu() * overlap_y.relu()
    gap = (-overlap_x).relu() + (-overlap_y).relu()
    region_area = ((x2 - x1) * (y2 - y1)).clamp(min=1e-6)
    box_area = ((right - left) * (bottom - top)).clamp(min=1e-6)
    iou = intersection / (region_area + box_area - intersection)
    region_iof, box_iof = intersection / region_area, intersection / box_area
    beside_weights = (1 - iou / _DUPLICATE_IOU).relu() * (-_GAP_DECAY * gap).exp()
    offsets = 2 * (x1 + x2 - (left + right)), 2 * (y1 + y2 - (top + bottom))
    relations = torch.cat([beside_weights * value for value in (*offsets, region_iof, box_iof)], 1)
    return region_iof.square().square(), beside_weights, relations


def compute_redundancy_features(logits: Tensor, scores: Tensor, boxes_xyxy: Tensor) -> Tensor:
    """Compare each candidate with better ones, to tell another instance from a part or a group.

    Takes the final `logits` (N, Q), the proposal `scores` (N, Q) and `boxes_xyxy` (N, Q, 4).
    Returns (N, Q, NUM_REDUNDANCY_FEATURES).
    """
    logit_margins = logits - logits.amax(1, keepdim=True)
    score_margins = scores - scores.amax(1, keepdim=True)
    pairs = boxes_xyxy[:, :, None], boxes_xyxy[:, None]
    iofs = compute_iof(*pairs)
    is_better = logits[:, None] > logits[:, :, None]
    max_iou, max_inside, max_containing = (
        (overlaps * is_better).amax(2) for overlaps in (compute_iou(*pairs), iofs, iofs.mT)
    )
    max_iof = torch.maximum(max_inside, max_containing)
    distinctness = (_DISTINCT_SLOPE * (_DISTINCT_IOF - max_iof)).clamp(0, 1)
    target_probs = (logit_margins + _TARGET_MARGIN).sigmoid()
    off_diagonal = ~torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
    log_sizes = (boxes_xyxy[..., 2:] - boxes_xyxy[..., :2]).clamp(min=1e-3).log().mean(2)
    soft_ranks = (is_better * distinctness[:, None]).sum(2)
    rank_encoding = [(soft_ranks - rank).clamp(0, 1) for rank in range(3)]
    bounded = max_iou, max_inside, max_containing, distinctness, target_probs, *rank_encoding
    unbounded = logits, logit_margins, score_margins
    features = [
        *(value.clamp(min=-_MAX_FEATURE_VALUE) / 2 for value in unbounded),
        *(2 * value for value in bounded),
        (iofs.mT * off_diagonal * target_probs[:, None]).sum(2),  # the targets that a box contains
        (log_sizes - (log_sizes * logits.softmax(1)).sum(1, keepdim=True)).abs(),
    ]
    return torch.stack(features, 2)
