"""The fine-tuned model: a frozen open-vocabulary `IRVG` and a detection head for custom classes."""

from collections.abc import Sequence
from typing import Any, override

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import ConfigType
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.backbones.open_region_encoder import RegionProposalEncoder
from irvg_mm.models.dense_heads.class_finder import ClassFinder
from irvg_mm.models.detectors.irvg import IRVG
from irvg_mm.models.detectors.network import encode_images
from irvg_mm.models.language_models.expression_parser import ExpressionParser, ParsedExpressions
from irvg_mm.models.layers.geometry import compute_iou
from irvg_mm.models.layers.transformer import gather_rows
from irvg_mm.models.losses.open_vocabulary_losses import (
    build_class_targets,
    compute_detection_losses,
)
from irvg_mm.models.query_generators.word_queries import WordQueries
from irvg_mm.models.task_modules.instance_selection import (
    DEFAULT_THRESHOLDS,
    select_anchor,
    select_instances,
    suppress_duplicates,
)
from irvg_mm.models.utils.device import disable_cudnn_attention
from irvg_mm.models.utils.feature_cache import TextFeatureCache
from irvg_mm.structures import (
    Batch,
    Candidates,
    ClassTargets,
    Detections,
    NetworkOutput,
    PredictionTensors,
    Targets,
    TextBatch,
    VisualMap,
)

_MAX_UNKNOWN_SUBJECT_WEIGHT = 0.5  # of unknown words; from here on, the base model predicts
# A detection attends to the base model's candidates by their IoU with it and by their logits.
_MIN_ATTENTION_IOU, _ATTENTION_IOU_WEIGHT, _ATTENTION_LOGIT_WEIGHT = 0.3, 20, 0.5
_PER_QUERY_FIELDS = ('other_boxes', 'other_scores', 'own_scores')


@MODELS.register_module()
class OwnClassesIRVG(IRVG):
    """Adds a `ClassFinder`, the only trained module, to a model of the starter's architecture.

    If the subject is one of `classes`, the finder detects it, rules apply the position, size and
    count words, and the base model verifies the other words. The base model alone handles all other
    expressions, so their predictions do not change.

    Args:
        classes: The class names, as they appear in expressions.
        finder: Additional arguments of `ClassFinder`.
        **options: The arguments of an `IRVG` with `WordQueries` and an `image_encoder.detailer`.

    Attributes:
        thresholds: The logit thresholds of `select_instances`, which `ClassValLoop` sets.
    """

    class_embeddings: Tensor
    thresholds: Tensor

    def __init__(
        self, *, classes: Sequence[str], finder: ConfigType | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        image_tower, text_tower = self.towers.values()
        source_types = [type(source) for source in self.query_sources]
        if source_types != [WordQueries] or not image_tower.detailer:
            raise InputError(
                'OwnClassesIRVG needs WordQueries as model.decoder.queries, and a '
                'model.image_encoder.detailer'
            )
        if not classes:
            raise InputError('model.classes is empty; `irvg finetune` sets it')
        self.requires_grad_(False)
        self.classes = list(classes)
        self.parser = ExpressionParser(classes, text_tower)
        owlvit_dims = text_tower.text_projection.out_features
        self.finder = ClassFinder(
            num_classes=len(classes),
            region_dims=owlvit_dims,
            dense_dims=image_tower.detailer.embed_dims,
            **finder or {},
        )
        self.register_buffer('thresholds', torch.tensor(DEFAULT_THRESHOLDS))
        # Not stored, so that weights trained on other classes can initialize the model.
        class_embeddings = torch.zeros(len(classes), owlvit_dims)
        self.register_buffer('class_embeddings', class_embeddings, persistent=False)
        self.register_load_state_dict_post_hook(_embed_class_names)

    @property
    @override
    def training_tower(self) -> nn.Module:
        return RegionProposalEncoder(self.towers['image'])

    @property
    def pretrained_tensor_names(self) -> list[str]:
        """The state dict keys that `load_from` must provide, since they are never initialized."""
        names = self.network.state_dict(prefix='network.')
        return [name for name in names if not name.startswith('network.image_encoder.detailer.')]

    @override
    def init_weights(self) -> None:
        self.towers['image'].detailer.init_weights()

    @override
    def forward(
        self,
        inputs: Batch,
        data_samples: list[DetDataSample] | None = None,
        mode: str = 'tensor',
        targets: Targets | None = None,
    ) -> dict[str, Tensor] | list[DetDataSample] | NetworkOutput:
        if mode != 'loss' or data_samples is None:
            return super().forward(inputs, data_samples, mode)
        self.trained_on_absent.fill_(1)
        return self.loss_and_predict(inputs, data_samples)[0]

    @disable_cudnn_attention()
    def loss_and_predict(
        self, batch: Batch, samples: list[DetDataSample]
    ) -> tuple[dict[str, Tensor], Detections, ClassTargets]:
        """Return the losses, final detections and targets for `samples` of a `ClassDataset`."""
        pad_images, device = self.data_preprocessor.pad_images, self.class_embeddings.device
        if self.image_cache:
            visual_map = self.image_cache.get_features(batch, pad_images)
        else:
            visual_map = encode_images(self.training_tower, pad_images(batch.images))
        targets = build_class_targets(samples, self.classes, device)
        losses: dict[str, Tensor] = {}
        with torch.autocast(device.type, enabled=False):
            stage_outputs = self.finder(visual_map.regions, self.class_embeddings)
            for stage, detections in enumerate(stage_outputs, 1):
                class_loss, box_loss = compute_detection_losses(detections, targets)
                losses |= {f'loss_class{stage}': class_loss, f'loss_box{stage}': box_loss}
        return losses, stage_outputs[-1], targets

    @override
    def predict_tensors(
        self, visual_map: VisualMap, texts: TextBatch, text_cache: TextFeatureCache | None = None
    ) -> tuple[PredictionTensors, NetworkOutput]:
        # Omit the dense features, which the base model would copy once per expression.
        base_map = VisualMap.from_tensors(visual_map.to_tensors()[:-1])
        base_predictions, outputs = super().predict_tensors(base_map, texts, text_cache)
        [candidates] = outputs.decoder_output.candidates
        with torch.autocast(self.class_embeddings.device.type, enabled=False):
            parsed = self.parser(texts.tokens, texts.padding)
            detections = self.finder(visual_map.regions, self.class_embeddings)[-1]
            predictions = self._predict_classes(parsed, detections, texts.image_index, candidates)
        # "The man with a fish" and "the fish tank" mention the class, but not as their subject.
        unknown_weight = (candidates.auxiliary.subject_weights * parsed.unknown_mask).sum(1)
        use_finder = parsed.has_class & (unknown_weight < _MAX_UNKNOWN_SUBJECT_WEIGHT)
        return _merge_predictions(use_finder, predictions, base_predictions), outputs

    def _predict_classes(
        self,
        parsed: ParsedExpressions,
        detections: Detections,
        image_index: Tensor,
        candidates: Candidates,
    ) -> PredictionTensors:
        class_logits = detections.logits.index_select(0, image_index).mT
        boxes_xyxy = detections.boxes_xyxy[image_index]
        subject_logits, anchor_logits = (
            gather_rows(class_logits, class_index[:, None].clamp(min=0))[:, 0]
            for class_index in (parsed.subject, parsed.anchor)
        )
        anchor = select_anchor(anchor_logits, boxes_xyxy)
        logits, boxes_xyxy = suppress_duplicates(subject_logits, boxes_xyxy)
        penalties = _compute_token_penalties(parsed, boxes_xyxy, candidates)
        match_probs = (-penalties.sum(2)).exp()
        selection = select_instances(
            parsed, logits, boxes_xyxy, match_probs, anchor, self.thresholds
        )

        best_indices = selection.best_indices[:, None]
        name_mismatch, spatial_mismatch, count_mismatch = selection.mismatch_probs.split(1, 1)
        word_mismatch = 1 - (-gather_rows(penalties, best_indices)[:, 0]).exp()
        rule_mismatch = torch.maximum(
            parsed.condition_mask * spatial_mismatch, parsed.count_mask * count_mismatch
        )
        # The other words can mismatch only if the class is present.
        other_mismatch = torch.maximum(word_mismatch, rule_mismatch) * (1 - name_mismatch)
        boxes = bbox_xyxy_to_cxcywh(boxes_xyxy)
        return PredictionTensors(
            boxes=gather_rows(boxes, best_indices)[:, 0],
            scores=selection.scores,
            other_boxes=boxes,
            other_scores=selection.additional_probs,
            own_scores=selection.referent_probs,
            doubts=torch.where(parsed.subject_mask, name_mismatch, other_mismatch),
        )


def _compute_token_penalties(
    parsed: ParsedExpressions, boxes_xyxy: Tensor, candidates: Candidates
) -> Tensor:
    """Return the negative log-probability (N, Q, L) that each unparsed token matches each box.

    A box takes it from the candidate that it overlaps, or else from the best candidate.
    """
    assert candidates.token_logits is not None
    ious = compute_iou(boxes_xyxy[:, :, None], bbox_cxcywh_to_xyxy(candidates.boxes)[:, None])
    overlap_logits = _ATTENTION_IOU_WEIGHT * (ious - _MIN_ATTENTION_IOU).relu()
    attention = (overlap_logits + _ATTENTION_LOGIT_WEIGHT * candidates.logits[:, None]).softmax(2)
    penalties = attention @ F.softplus(-candidates.token_logits)
    # Words after the subject describe its context, and count only if the base model recognizes it.
    subject_probs = (-(penalties * parsed.subject_mask[:, None]).sum(2, keepdim=True)).exp()
    tail_weights = torch.where(parsed.tail_mask[:, None], subject_probs, 1)
    return penalties * parsed.unparsed_mask[:, None] * tail_weights


def _merge_predictions(
    use_first: Tensor, first: PredictionTensors, second: PredictionTensors
) -> PredictionTensors:
    """Select rows by `use_first` (N,), after zero-padding both to the same number of queries."""
    merged = []
    for name, tensor, fallback in zip(PredictionTensors._fields, first, second, strict=True):
        assert tensor is not None and fallback is not None
        if name in _PER_QUERY_FIELDS:
            num_queries = max(tensor.shape[1], fallback.shape[1])
            tensor, fallback = (
                F.pad(value, (0, 0) * (value.ndim - 2) + (0, num_queries - value.shape[1]))
                for value in (tensor, fallback)
            )
        mask = use_first.to(fallback.device).view(-1, *[1] * (fallback.ndim - 1))
        merged.append(torch.where(mask, tensor.to(fallback.device).to(fallback.dtype), fallback))
    return PredictionTensors._make(merged)


def _embed_class_names(model: OwnClassesIRVG, _incompatible_keys: object) -> None:
    model.class_embeddings.copy_(model.towers['text'].embed_phrases(model.classes))
