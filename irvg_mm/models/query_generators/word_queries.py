"""Open-vocabulary queries: region proposals that are verified against each word of the expression.

Shape notation: N expressions, L words, K regions, Q candidates. Changing the constants changes the
forward pass, which invalidates existing checkpoints.
"""

from typing import NamedTuple, cast, override

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.language_models.open_word_encoder import OpenWordEncoder
from irvg_mm.models.layers.geometry import compute_iou
from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.models.losses.criterion import MASKED_LOGIT, Criterion
from irvg_mm.models.losses.open_vocabulary_losses import (
    compute_attribution_loss,
    compute_proposal_loss,
    compute_verification_loss,
)
from irvg_mm.models.query_generators.query_source import QuerySource
from irvg_mm.models.query_generators.word_features import (
    NUM_MATCH_FEATURES,
    NUM_POSITION_FEATURES,
    NUM_REDUNDANCY_FEATURES,
    ContrastVocabulary,
    Similarities,
    compute_match_features,
    compute_position_features,
    compute_redundancy_features,
    compute_similarities,
    gather_word_features,
)
from irvg_mm.models.task_modules.nms import apply_box_voting, apply_fast_nms
from irvg_mm.models.utils.tower import ImageTower, TextTower
from irvg_mm.structures import (
    OPEN_REGION_FEATURE_NAMES,
    Candidates,
    OpenRegionFeatures,
    Regions,
    Targets,
    TextFeatures,
    VisualMap,
)
from irvg_mm.utils.colors import COLOR_NAMES

# The context block.
_MAX_RELATIVE_DISTANCE = 6  # in words
_KEY_DIMS = 16
_POSITION_BIAS_GAIN = 3

# Proposal selection.
_INITIAL_FUSION_WEIGHTS = (1.0, 0.3)  # of OWL-ViT and SigLIP
_OBJECTNESS_GAIN = 5
_SIZE_PRIOR_DIMS = 16
_TYPICAL_LOGIT_SCALE = 20  # normalizes OWL-ViT's logit scale
_PRE_NMS_FACTOR = 4  # NMS runs on this multiple of `num_queries`
_NMS_IOU_THRESHOLD = 0.6
_DUPLICATE_PENALTY = 100  # finite, so that duplicates can fill the remaining queries

# Word verification.
_COLOR_LOGIT_GAIN, _COLOR_EPSILON, _COLOR_FEATURE_GAIN = 8, 0.01, 4
_GATE_INIT_SCALE = 0.3
_LINEAR_MATCH_GAIN, _LINEAR_POSITION_GAIN = 0.2, 0.3
_MATCH_PRIOR_LOGIT = 2
_IGNORED_TOKEN_LOGIT = 1e4  # for a token that does not end a word, so that its penalty is 0
_QUALITY_PRIOR_LOGIT, _SCORE_MARGIN_WEIGHT, _MAX_LOGIT_GAIN = 2, 0.5, 4

# Plural expressions: a member is a candidate that is one of several targets.
_MEMBER_DIMS = 64
_COUNT_INPUT_GAIN, _MEMBER_LOGIT_SCALE = 2, 0.5
_PROPOSAL_LOSS_WEIGHT = 0.5


class WordQueryOutputs(NamedTuple):
    """The `auxiliary` field of the `Candidates` of `WordQueries`."""

    proposal_scores: Tensor  # (N, K)
    regions_xyxy: Tensor  # (N, K, 4)
    base_logits: Tensor  # (N, Q), the logit of a candidate that matches every word
    logits: Tensor  # (N, Q), not detached
    subject_weights: Tensor  # (N, L), each word's weight in the proposal score, on its last token


@MODELS.register_module()
class WordQueries(QuerySource):
    """Generates queries from the outputs of `OpenRegionEncoder` and `OpenWordEncoder`.

    A candidate's logit is a base logit plus the log-probability that each word matches it. One
    mismatched word therefore rejects the candidate, and is reported in the `unmatched` field of the
    prediction.

    Args:
        embed_dims: The number of channels of a query.
        word_dims: The number of channels of the text tower.
        num_queries: The number of candidates.
        detector_dims: The size of OWL-ViT's text embeddings.
        num_common: The number of frequent words from which contrast words ("blue" for "red") are
            selected.
        role_dims: The size of the contextual word embeddings.
        judge_dims: The hidden size of the word verifier.
        dropout: The dropout probability.
        blame_weight: The weight of the token attribution loss on hard negatives.
    """

    needs_edited_tokens = True

    def __init__(
        self,
        *,
        embed_dims: int,
        word_dims: int,
        num_queries: int = 16,
        detector_dims: int = 512,
        num_common: int = 1024,
        role_dims: int = 96,
        judge_dims: int = 48,
        dropout: float = 0.1,
        blame_weight: float = 1.0,
    ) -> None:
        super().__init__()
        siglip_dims = word_dims - 2 * detector_dims - 1  # see `OpenWordFeatures`
        if siglip_dims < 1:
            raise InputError("WordQueries needs model.text_encoder.type='OpenWordEncoder'")
        self.num_queries, self.owlvit_dims = num_queries, detector_dims
        self.attribution_weight = blame_weight
        self.contrast_vocabulary = ContrastVocabulary(num_common, detector_dims, siglip_dims)
        self.context_block = _ContextBlock(detector_dims, role_dims, dropout)
        self.word_attention = _RelativeAttentionWeights(role_dims, num_heads=3)
        self.proposal_scorer = _ProposalScorer(role_dims, detector_dims)
        self.color_classifier = nn.Linear(detector_dims, len(COLOR_NAMES))
        self.position_mlp = nn.Sequential(
            nn.Linear(NUM_POSITION_FEATURES, judge_dims),
            nn.GELU(),
            nn.Linear(judge_dims, judge_dims),
        )
        self.word_verifier = _WordVerifier(role_dims, judge_dims)
        self.quality_head = nn.Linear(judge_dims, 1)
        self.max_logit = nn.Parameter(torch.ones(1))
        self.query_projection = nn.Sequential(
            nn.Linear(2 * judge_dims + role_dims + NUM_REDUNDANCY_FEATURES, embed_dims),
            nn.LayerNorm(embed_dims),
        )
        self.member_mlp = nn.Sequential(
            nn.Linear(NUM_REDUNDANCY_FEATURES, _MEMBER_DIMS),
            nn.GELU(),
            nn.Linear(_MEMBER_DIMS, _MEMBER_DIMS),
            nn.GELU(),
        )
        self.count_gate_offset = nn.Parameter(torch.randn(_MEMBER_DIMS) / 2)
        self.count_gate = nn.Sequential(nn.Dropout(dropout), nn.Linear(detector_dims, _MEMBER_DIMS))

    @override
    def check_image_tower(self, image_tower: ImageTower) -> None:
        leading_names = image_tower.extra_feature_names[: len(OPEN_REGION_FEATURE_NAMES)]
        if leading_names != OPEN_REGION_FEATURE_NAMES:
            raise InputError("WordQueries needs model.image_encoder.type='OpenRegionEncoder'")

    @override
    def init_from_text_tower(self, text_tower: TextTower) -> None:
        tower, vocabulary = cast(OpenWordEncoder, text_tower), self.contrast_vocabulary
        vocabulary.set_embeddings(tower.embed_common_words(vocabulary.num_words))

    @override
    def forward(self, fused_map: VisualMap, text_features: TextFeatures) -> Candidates:
        regions = fused_map.regions
        assert regions is not None
        # The features are small differences between similarities, which need float32.
        with torch.autocast(text_features.padding.device.type, enabled=False):
            candidates = self._generate_candidates(regions, text_features)
        positions = fused_map.sample_positions(candidates.boxes)
        return candidates._replace(features=candidates.features + positions)

    def _generate_candidates(self, regions: Regions, text_features: TextFeatures) -> Candidates:
        # 1. Encode the words and compare them with the regions.
        with torch.no_grad():
            word_features = gather_word_features(text_features, self.owlvit_dims)
            contrast_embeddings = self.contrast_vocabulary(word_features)
            similarities = compute_similarities(regions, word_features, contrast_embeddings)
        padding, word_to_token = word_features.padding, word_features.word_to_token
        word_embeddings = F.normalize(contrast_embeddings.owlvit_centered, dim=2)
        context = self.context_block(word_embeddings, padding)

        # 2. Select Q proposals by the words that name the subject.
        regions_xyxy = bbox_cxcywh_to_xyxy(regions.boxes)
        region_scores, subject_weights = self.proposal_scorer(
            regions, similarities, context, padding
        )
        with torch.no_grad():
            indices, boxes_xyxy = select_proposals(region_scores, regions_xyxy, self.num_queries)
            position_features, subject_probs = compute_position_features(
                gather_rows(regions.boxes, indices), region_scores.gather(1, indices)
            )

        # 3. Verify each word at each proposal.
        attention = self.word_attention(context, padding)
        match_features = compute_match_features(
            regions=regions,
            indices=indices,
            subject_probs=subject_probs,
            similarities=similarities,
            contrast_embeddings=contrast_embeddings,
            color_scores=self._compute_color_scores(regions, word_embeddings),
            head_noun_attention=attention[:, 0],
            padding=padding,
        )
        position_embeddings = self.position_mlp(position_features)
        word_logits, word_states = self.word_verifier(
            match_features, position_features, position_embeddings, context, attention[:, 1:]
        )

        # 4. Subtract each word's penalty from a base logit, which reflects the box quality.
        scores = region_scores.gather(1, indices)
        quality_logits = self.quality_head(position_embeddings)[..., 0] + _QUALITY_PRIOR_LOGIT
        score_margins = scores - scores.amax(1, keepdim=True)
        quality_logits = quality_logits + _SCORE_MARGIN_WEIGHT * score_margins
        base_logits = _MAX_LOGIT_GAIN * self.max_logit + F.logsigmoid(quality_logits)
        ignored_token_mask = 1 - word_to_token.sum(1, keepdim=True)
        token_logits = word_logits @ word_to_token + _IGNORED_TOKEN_LOGIT * ignored_token_mask
        logits = base_logits - F.softplus(-token_logits).sum(2)

        # 5. Build the queries. They are detached, since the MFSD losses degrade the verifier.
        with torch.no_grad():
            word_weights = (~padding / (~padding).sum(1, keepdim=True).clamp(min=1))[:, None]
            mean_context = (word_weights @ context).expand(-1, self.num_queries, -1)
            mean_states = (word_states * word_weights[..., None]).sum(2)
            redundancy = compute_redundancy_features(logits, scores, boxes_xyxy)
            inputs = torch.cat([mean_states, position_embeddings, mean_context, redundancy], 2)
        subject_weights = (subject_weights[:, None] @ word_to_token)[:, 0]
        outputs = WordQueryOutputs(
            region_scores, regions_xyxy, base_logits, logits, subject_weights
        )
        return Candidates(
            features=self.query_projection(inputs),
            boxes=bbox_xyxy_to_cxcywh(boxes_xyxy),
            logits=logits.detach(),
            auxiliary=outputs,
            token_logits=token_logits,
            member_logits=self._compute_member_logits(redundancy, word_embeddings, padding),
        )

    def _compute_color_scores(self, regions: Regions, word_embeddings: Tensor) -> Tensor:
        """Return (N, K, L): the score in each region of the color that each word names."""
        color_fractions = OpenRegionFeatures.from_regions(regions).color_fractions
        word_colors = self.color_classifier(_COLOR_LOGIT_GAIN * word_embeddings).softmax(2)
        color_scores = (color_fractions + _COLOR_EPSILON).sqrt() @ word_colors.mT
        return _COLOR_FEATURE_GAIN * color_scores - 1

    def _compute_member_logits(
        self, redundancy: Tensor, word_embeddings: Tensor, padding: Tensor
    ) -> Tensor:
        """Return (N, Q) logits of being one of several targets.

        The summed word embeddings gate `redundancy`, so that words such as "both" or "three" affect
        the number of targets.
        """
        gate = self.count_gate(_COUNT_INPUT_GAIN * (~padding).float()[:, None] @ word_embeddings)
        gated = self.member_mlp(redundancy) * (gate + self.count_gate_offset)
        return gated.sum(2) * _MEMBER_LOGIT_SCALE

    @override
    def loss(
        self, candidates: Candidates, targets: Targets, criterion: Criterion
    ) -> dict[str, Tensor]:
        outputs: WordQueryOutputs = candidates.auxiliary
        token_logits, boxes_xyxy = candidates.token_logits, bbox_cxcywh_to_xyxy(candidates.boxes)
        assert token_logits is not None
        attribution_loss = compute_attribution_loss(outputs.base_logits, token_logits, targets)
        proposal_loss = compute_proposal_loss(
            outputs.proposal_scores, outputs.regions_xyxy, targets
        )
        return {
            'loss_proposal': _PROPOSAL_LOSS_WEIGHT * proposal_loss,
            'loss_verification': compute_verification_loss(outputs.logits, boxes_xyxy, targets),
            'loss_attribution': self.attribution_weight * attribution_loss,
        }


def select_proposals(
    scores: Tensor, boxes_xyxy: Tensor, num_proposals: int
) -> tuple[Tensor, Tensor]:
    """Apply Fast NMS and box voting to `scores` (N, K) and `boxes_xyxy` (N, K, 4).

    Returns the indices (N, num_proposals) of the best boxes, and their voted coordinates.
    """
    scores, indices = scores.topk(min(_PRE_NMS_FACTOR * num_proposals, scores.shape[1]))
    boxes_xyxy = gather_rows(boxes_xyxy, indices)
    overlap_mask = compute_iou(boxes_xyxy[:, :, None], boxes_xyxy[:, None]) > _NMS_IOU_THRESHOLD
    is_duplicate = ~apply_fast_nms(scores, overlap_mask)
    keep_indices = (scores - _DUPLICATE_PENALTY * is_duplicate.float()).topk(num_proposals).indices
    voted_boxes = apply_box_voting(boxes_xyxy, scores, overlap_mask, keep_indices)
    return indices.gather(1, keep_indices), voted_boxes


class _RelativeAttentionWeights(nn.Module):
    """Maps features (N, L, C) to attention weights (N, heads, L, L) with relative position bias."""

    def __init__(self, embed_dims: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qk_proj = nn.Linear(embed_dims, 2 * num_heads * _KEY_DIMS)
        # The first three heads initially favor the next word, later words and earlier words.
        distances = torch.arange(-_MAX_RELATIVE_DISTANCE, _MAX_RELATIVE_DISTANCE + 1)
        bias = torch.zeros(num_heads, len(distances))
        bias[0], bias[1], bias[2] = distances == 1, (distances > 0) / 2, (distances < 0) / 2
        self.position_bias = nn.Parameter(bias.flatten())

    def forward(self, features: Tensor, padding: Tensor) -> Tensor:
        positions = torch.arange(features.shape[1], device=features.device)
        distances, max_distance = positions - positions[:, None], _MAX_RELATIVE_DISTANCE
        bias_indices = distances.clamp(-max_distance, max_distance) + max_distance
        projected = self.qk_proj(features).unflatten(2, (2, self.num_heads, _KEY_DIMS))
        queries, keys = projected.permute(2, 0, 3, 1, 4).unbind(0)
        bias = _POSITION_BIAS_GAIN * self.position_bias.view(self.num_heads, -1)[:, bias_indices]
        logits = queries @ keys.mT / _KEY_DIMS**0.5 + bias
        return logits.masked_fill(padding[:, None, None], MASKED_LOGIT).softmax(3)


class _ContextBlock(nn.Module):
    """Contextualizes unit word embeddings with a width-3 convolution and one self-attention layer.

    It maps (N, L, word_dims) to (N, L, embed_dims). It is deliberately small: a larger one learns
    to predict no target from the text alone, ignoring the image.
    """

    def __init__(self, word_dims: int, embed_dims: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Dropout(2 * dropout), nn.Linear(word_dims, embed_dims))
        self.window_projection = nn.Linear(3 * embed_dims, embed_dims)
        self.attention = _RelativeAttentionWeights(embed_dims, num_heads=4)
        self.v_proj = nn.Linear(embed_dims, embed_dims)
        self.out_proj = nn.Linear(embed_dims, embed_dims)
        self.norms = nn.ModuleList(nn.LayerNorm(embed_dims) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, word_embeddings: Tensor, padding: Tensor) -> Tensor:
        features = self.embedding(word_embeddings * word_embeddings.shape[2] ** 0.5)
        hidden = self.norms[0](features) * ~padding[..., None]
        window = [F.pad(hidden, (0, 0, 1, 0))[:, :-1], hidden, F.pad(hidden, (0, 0, 0, 1))[:, 1:]]
        features = features + self.dropout(F.gelu(self.window_projection(torch.cat(window, 2))))
        hidden = self.norms[1](features)
        values = self.v_proj(hidden).unflatten(2, (self.attention.num_heads, -1)).transpose(1, 2)
        attended = (self.attention(hidden, padding) @ values).transpose(1, 2).flatten(2)
        return self.norms[2](features + self.dropout(self.out_proj(attended)))


class _ProposalScorer(nn.Module):
    """Scores regions by attention-pooled word similarities, plus a text-independent prior."""

    def __init__(self, context_dims: int, owlvit_dims: int) -> None:
        super().__init__()
        self.attention_scorer = nn.Linear(context_dims, 3)  # for unigrams, bigrams and SigLIP
        self.fusion_weights = nn.Parameter(torch.tensor(_INITIAL_FUSION_WEIGHTS))
        self.objectness_head = nn.Linear(owlvit_dims, 1, bias=False)
        self.size_prior_mlp = nn.Sequential(
            nn.Linear(4, _SIZE_PRIOR_DIMS), nn.GELU(), nn.Linear(_SIZE_PRIOR_DIMS, 1, bias=False)
        )

    def forward(
        self, regions: Regions, similarities: Similarities, context: Tensor, padding: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scores (N, K), and the weight (N, L) of each word in the OWL-ViT term."""
        logits = self.attention_scorer(context).masked_fill(padding[..., None], MASKED_LOGIT)
        unigram_logits, bigram_logits, siglip_logits = logits.unbind(2)
        owlvit_weights = torch.cat([unigram_logits, bigram_logits], 1).softmax(1)
        owlvit_scores = similarities.owlvit_logits @ owlvit_weights[..., None]
        shift, scale = OpenRegionFeatures.from_regions(regions).logit_params.split(1, 2)
        log_sizes = regions.boxes[..., 2:].clamp(min=1e-4).log()
        prior = _OBJECTNESS_GAIN * self.objectness_head(regions.features)
        size_features = torch.cat([log_sizes, shift, scale / _TYPICAL_LOGIT_SCALE], 2)
        prior = prior + self.size_prior_mlp(size_features)
        siglip_centered = similarities.siglip_regions[..., : padding.shape[1]]
        siglip_scores = siglip_centered @ siglip_logits.softmax(1)[..., None]
        owlvit_weight, siglip_weight = self.fusion_weights
        scores = owlvit_weight * owlvit_scores + siglip_weight * siglip_scores + prior
        return scores[..., 0], owlvit_weights.unflatten(1, (2, -1)).sum(1)


class _WordVerifier(nn.Module):
    """Classifies whether each word matches each candidate, with the text gating the features."""

    def __init__(self, context_dims: int, hidden_dims: int) -> None:
        super().__init__()
        self.gate_sizes = [hidden_dims] * 3 + [NUM_MATCH_FEATURES, 1]
        self.gates = nn.Linear(context_dims, sum(self.gate_sizes))
        self.gates.weight.data.mul_(_GATE_INIT_SCALE)
        self.match_projection = nn.Linear(NUM_MATCH_FEATURES, hidden_dims)
        self.mixing_projection = nn.Linear(3 * hidden_dims, hidden_dims)
        self.classifier = nn.Linear(hidden_dims, 1)
        # A linear path from `position_features` to the logits, since
        # `position_embeddings * position_gate` trains slowly.
        self.position_weights = nn.Linear(context_dims, NUM_POSITION_FEATURES)
        for parameter in self.position_weights.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self,
        match_features: Tensor,
        position_features: Tensor,
        position_embeddings: Tensor,
        context: Tensor,
        attention: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return logits (N, Q, L) and hidden states. `attention` (N, 2, L, L) mixes the words."""
        gates = self.gates(context)[:, None].split(self.gate_sizes, 3)
        match_gate, position_gate, mixing_gate, linear_weights, bias = gates
        hidden = self.match_projection(match_features) * (1 + match_gate)
        hidden = F.gelu(hidden + position_embeddings[:, :, None] * position_gate)
        attended = [weights[:, None] @ hidden for weights in attention.unbind(1)]
        mixed = F.gelu(self.mixing_projection(torch.cat([hidden, *attended], 3)))
        hidden = hidden + mixed * mixing_gate
        match_term = _LINEAR_MATCH_GAIN * (match_features * linear_weights).sum(3, keepdim=True)
        logits = self.classifier(hidden) + match_term + bias + _MATCH_PRIOR_LOGIT
        position_weights = self.position_weights(context).mT
        position_term = _LINEAR_POSITION_GAIN * position_features @ position_weights
        return logits[..., 0] + position_term, hidden
