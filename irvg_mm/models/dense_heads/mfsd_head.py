"""The multi-stage false-alarm sensitive decoder, MFSD (section 3.3 and Figure 5 of the paper)."""

import logging
from collections.abc import Sequence
from typing import cast

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.utils import ConfigType
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.dense_heads.plural_head import PluralHead
from irvg_mm.models.layers.transformer import (
    Attention,
    FeedForward,
    build_box_head,
    gather_rows,
    init_xavier_weights,
)
from irvg_mm.models.losses.criterion import Criterion
from irvg_mm.models.query_generators.query_source import QuerySource
from irvg_mm.models.task_modules.assigners import compute_hit_mask
from irvg_mm.structures import (
    DecoderOutput,
    Fusion,
    PredictionTensors,
    Targets,
    TextFeatures,
    VisualMap,
)

_RESIDUAL_INIT_SCALE = 0.01  # keeps the initial outputs close to those of the query source


def build_mixture_embedding(text_features: TextFeatures) -> TextFeatures:
    """Append N rows of Gaussian noise to (N, L, C), with the unpadded tokens' mean and std."""
    tokens, padding = text_features
    features = tokens.detach().float()
    weights = (~padding)[..., None] / (~padding).sum()
    mean = (features * weights).sum((0, 1))
    std = ((features - mean).square() * weights).sum((0, 1)).sqrt()
    noise = (mean + std * torch.randn_like(features)).to(tokens.dtype)
    return TextFeatures(torch.cat([tokens, noise]), padding.repeat(2, 1))


class _DecoderStage(nn.Module):
    """Cross-attention to the text and then to the visual map, followed by a feed-forward network.

    `with_self_attention` adds self-attention, and a residual connection around the text attention.
    """

    def __init__(
        self,
        embed_dims: int,
        text_dims: int,
        num_heads: int,
        hidden_dims: int,
        dropout: float,
        with_self_attention: bool,
    ) -> None:
        super().__init__()
        self.self_attention = (
            Attention(embed_dims, num_heads, dropout) if with_self_attention else None
        )
        self.text_attention = Attention(embed_dims, num_heads, dropout, text_dims)
        self.text_norm = nn.LayerNorm(embed_dims)
        self.map_attention = Attention(embed_dims, num_heads, dropout)
        self.dropout = nn.Dropout(dropout)
        self.map_norm = nn.LayerNorm(embed_dims)
        self.ffn = FeedForward(embed_dims, hidden_dims, dropout)
        self.norm = nn.LayerNorm(embed_dims)

    def forward(
        self, queries: Tensor, text_features: TextFeatures, keys: Tensor, visual_map: VisualMap
    ) -> Tensor:
        """Update `queries` (N, Q, C) into the paper's R_feature, with map `keys` (N, H * W, C).

        With a mixture embedding, `queries` and `text_features` have 2N rows.
        """
        num_expressions, num_queries = keys.shape[0], queries.shape[1]
        tokens, token_padding = text_features
        hidden = self.text_attention(queries, tokens, tokens, token_padding)
        if self.self_attention is None:
            hidden = self.text_norm(hidden)
        else:
            hidden = self.text_norm(queries + hidden)
            hidden = queries = hidden + self.self_attention(hidden, hidden, hidden)
        # Both halves of a mixture attend to the same map, so reshape (2N, Q) to (N, 2Q) and back.
        hidden = hidden.unflatten(0, (-1, num_expressions)).transpose(0, 1).flatten(1, 2)
        hidden = self.map_attention(hidden, keys, visual_map.features, visual_map.padding)
        hidden = hidden.unflatten(1, (-1, num_queries)).transpose(0, 1).flatten(0, 1)
        return self.norm(self.ffn(self.map_norm(queries + self.dropout(hidden))))


@MODELS.register_module()
class MFSDHead(nn.Module):
    """Decodes queries into boxes and presence logits.

    Args:
        embed_dims: The number of channels of the visual map and the queries.
        text_dims: The number of channels of the neck's text features.
        loss_existence: The config of the presence loss.
        loss_box: The config of a loss on normalized xyxy boxes, or a list of them.
        num_stages: The number of decoder stages.
        num_queries: The number of `LearnedQueries`, if `queries` is None.
        num_heads: The number of attention heads.
        hidden_dims: The hidden size of the feed-forward networks.
        dropout: The dropout probability.
        mixture_weight: The loss weight of the mixture embedding's noise half. 0 disables it.
        queries: The config of a `QuerySource`, or a list of them. None uses `LearnedQueries`.
        presence: 'existence' scores presence by the top query, as in the paper. 'none' uses one
            softmax over all queries and a "none" class.
        several_targets: Whether to support expressions with more than one box.
        singular_weight: See `PluralHead`.
        assigner: The assigner config. The default is `OneToOneAssigner` for `presence='none'` or
            `several_targets`, and otherwise that of the first query source.
        word_dims: The number of channels of the text tower, if an adapter changes them.

    Attributes:
        with_box_refine: Whether the queries have reference boxes. The stages then use
            self-attention, take their values from the fused map, and refine the boxes iteratively.
    """

    _has_warned_of_query_count = False

    def __init__(
        self,
        *,
        embed_dims: int,
        text_dims: int,
        loss_existence: ConfigType,
        loss_box: ConfigType | Sequence[ConfigType],
        num_stages: int = 4,
        num_queries: int = 10,
        num_heads: int = 8,
        hidden_dims: int = 2048,
        dropout: float = 0.1,
        mixture_weight: float = 1.0,
        queries: ConfigType | Sequence[ConfigType] | None = None,
        presence: str = 'existence',
        several_targets: bool = False,
        singular_weight: float = 1.0,
        assigner: ConfigType | None = None,
        word_dims: int | None = None,
    ) -> None:
        super().__init__()
        if presence not in ('existence', 'none'):
            raise InputError(f"presence must be 'existence' or 'none', got {presence!r}")
        dims = {'embed_dims': embed_dims, 'word_dims': word_dims or text_dims}
        queries = queries or {'type': 'LearnedQueries', 'num_queries': num_queries}
        source_configs = [queries] if isinstance(queries, dict) else queries
        sources = [MODELS.build(config, default_args=dims) for config in source_configs]
        self.mixture_weight = mixture_weight
        self.with_box_refine = any(source.has_reference_boxes for source in sources)
        stage_args = embed_dims, text_dims, num_heads, hidden_dims, dropout, self.with_box_refine
        self.stages = nn.ModuleList(_DecoderStage(*stage_args) for _ in range(num_stages))
        self.presence_head = nn.Linear(embed_dims, 2)
        self.box_head = build_box_head(embed_dims)
        init_xavier_weights(self)
        if self.with_box_refine:
            for output_layer in (self.presence_head, self.box_head[-1]):
                output_layer.get_parameter('weight').data.mul_(_RESIDUAL_INIT_SCALE)
        self.query_sources = nn.ModuleList(sources)
        self.plural_head = (
            PluralHead(**dims, singular_weight=singular_weight) if several_targets else None
        )
        self.criterion = Criterion(loss_existence, loss_box, joint_softmax=presence == 'none')
        needs_one_to_one = several_targets or presence == 'none'
        default_assigner = 'OneToOneAssigner' if needs_one_to_one else sources[0].assigner
        self.assigner = TASK_UTILS.build(assigner or {'type': default_assigner})
        if several_targets and getattr(self.assigner, 'takes_one_box', False):
            raise InputError(
                f'{type(self.assigner).__name__} does not support several_targets=True'
            )

    def forward(
        self, visual_map: VisualMap, fusion: Fusion, text_tower_features: TextFeatures
    ) -> DecoderOutput:
        """Decode N expressions, one per row. `text_tower_features` precede any adapter."""
        fused_map = visual_map.with_features(fusion.fused_map)
        candidates = tuple(source(fused_map, text_tower_features) for source in self.query_sources)
        queries = torch.cat([group.features for group in candidates], 1)
        reference_boxes = torch.cat([group.boxes for group in candidates], 1)
        initial_logits = torch.cat([group.logits for group in candidates], 1)
        keys = fused_map.features + fused_map.positions
        values = fused_map if self.with_box_refine else visual_map
        use_mixture = self.training and self.mixture_weight > 0
        queries = queries.repeat(2, 1, 1) if use_mixture else queries
        stage_outputs = []
        for index, stage in enumerate(self.stages):
            level = min(index, len(fusion.text_levels) - 1)
            text_features = TextFeatures(fusion.text_levels[level], text_tower_features.padding)
            text_features = build_mixture_embedding(text_features) if use_mixture else text_features
            queries = stage(queries, text_features, keys, values)
            stage_outputs.append(queries)
        # bf16 would quantize the boxes to 2.5 pixels on a 640-pixel image.
        with torch.autocast(keys.device.type, enabled=False):
            features = torch.stack(stage_outputs).float()
            num_expressions = text_tower_features.padding.shape[0]
            absent_logits, present_logits = self.presence_head(features).unbind(3)
            log_odds = present_logits - absent_logits
            logits, noise_logits = log_odds.tensor_split([num_expressions], dim=1)
            features = features[:, :num_expressions]
            deltas = self.box_head(features)
            deltas = deltas.cumsum(0) if self.with_box_refine else deltas
            boxes = (reference_boxes.float().logit(eps=1e-4) + deltas).sigmoid()
            plural_logits = None
            if self.plural_head:
                plural_logits = self.plural_head(features, text_tower_features, candidates)
        logits, noise_logits = logits + initial_logits, noise_logits if use_mixture else None
        return DecoderOutput(boxes, logits, noise_logits, candidates, plural_logits)

    def loss(self, decoder_output: DecoderOutput, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted losses, and the recall of the reference boxes for logging."""
        boxes, logits, noise_logits, source_outputs, plural_logits = decoder_output
        reference_boxes = torch.cat([candidates.boxes for candidates in source_outputs], 1)
        self._check_target_count(targets.boxes.shape[1], reference_boxes.shape[1])
        # All stages share one assignment.
        query_boxes = reference_boxes if self.with_box_refine else boxes[-1]
        assignment, criterion = self.assigner(query_boxes.detach(), targets), self.criterion
        gt_boxes = gather_rows(targets.boxes, assignment.box_index)
        box_weights = assignment.weight * assignment.is_positive
        losses = {
            'loss_existence': criterion.compute_existence_loss(logits, assignment, targets),
            'loss_box': criterion.compute_box_loss(boxes, gt_boxes, box_weights, targets),
        }
        if noise_logits is not None:
            noise_loss = criterion.compute_noise_loss(noise_logits, targets)
            losses['loss_mixture'] = self.mixture_weight * noise_loss
        if self.plural_head and plural_logits:
            losses |= self.plural_head.loss(plural_logits, assignment, targets)
        sources = cast(Sequence[QuerySource], self.query_sources)
        for source, candidates in zip(sources, source_outputs, strict=True):
            losses |= source.loss(candidates, targets, criterion)
            if len(sources) > 1:
                losses[f'{source.name}_recall'] = _compute_recall(candidates.boxes, targets)
        if self.with_box_refine:
            losses['candidate_recall'] = _compute_recall(reference_boxes, targets)
        return losses

    def predict(self, decoder_output: DecoderOutput) -> PredictionTensors:
        """Select the top query of the last stage of `decoder_output`.

        Scores are float64, and are moved to the CPU because MPS does not support that dtype.
        """
        boxes, logits = decoder_output.boxes[-1], decoder_output.logits[-1]
        # Ranked by logit, since probabilities near 1 round to the same value.
        presence_logits, best_indices = logits.max(dim=1)
        best_boxes = gather_rows(boxes, best_indices[:, None]).squeeze(1)
        if self.criterion.joint_softmax:
            presence_logits = logits.logsumexp(1)
            query_probs = F.pad(logits, (0, 1)).softmax(1)[:, :-1]
        else:
            query_probs = logits.sigmoid()
        additional_probs = mismatch_probs = None
        if self.plural_head and decoder_output.plural_logits:
            additional_probs = self.plural_head.predict(decoder_output.plural_logits, boxes, logits)
            additional_probs = additional_probs.cpu().double()
        token_logits = [candidates.token_logits for candidates in decoder_output.candidates]
        if token_logits and all(tensor is not None for tensor in token_logits):
            all_token_logits = torch.cat(cast(list[Tensor], token_logits), 1)
            best_token_logits = gather_rows(all_token_logits, best_indices[:, None])
            mismatch_probs = (-best_token_logits[:, 0].float()).sigmoid()
        scores = presence_logits.cpu().double().sigmoid()
        return PredictionTensors(
            best_boxes, scores, boxes, additional_probs, query_probs, mismatch_probs
        )

    @torch.no_grad()
    def shift_presence_logit(self, offset: float) -> None:
        """Add `offset` to the presence logit of every query, in place."""
        self.presence_head.bias[1] += offset

    def _check_target_count(self, num_targets: int, num_queries: int) -> None:
        if self.plural_head is None and num_targets > 1:
            raise InputError(
                'a record has several boxes, but the model predicts only one; set '
                "model.decoder.several_targets=True, or the dataset's skip_several_targets=True"
            )
        if num_targets > num_queries and not self._has_warned_of_query_count:
            self._has_warned_of_query_count = True
            logging.getLogger(__name__).warning(
                f'a record has {num_targets} boxes, but the decoder has only {num_queries} '
                'queries; increase model.decoder.queries.num_queries, or '
                'model.decoder.num_queries if the config has no `queries`'
            )


def _compute_recall(boxes: Tensor, targets: Targets) -> Tensor:
    """Return the percentage of ground-truth boxes that are hit by one of `boxes`."""
    hit_count = compute_hit_mask(boxes, targets).any(1).sum()
    return 100 * hit_count / targets.valid_mask.sum().clamp(min=1)
