"""Conversion to and from MMDetection's `DetDataSample`.

A detector takes one sample per image, whose `text` holds the expressions and whose
`gt_instances.labels` are expression indices. It returns one sample per expression.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from irvg_mm.records import Prediction, Record
from irvg_mm.utils.boxes import Box


@dataclass(frozen=True, slots=True)
class Expression:
    """A referring expression after the data pipeline.

    Attributes:
        record: The record before augmentation. Evaluation uses its boxes.
        text: The model input, which differs from `record.text` after a flip.
        boxes: The xyxy target boxes, normalized to the augmented image.
        index: The index of the expression in its dataset.
        masked_texts: Variants of `text` with masked words, for MRCS.
        truncated: Whether the tokenizer truncated `text`.
    """

    record: Record
    text: str
    boxes: tuple[Box, ...] = ()
    index: int = 0
    masked_texts: tuple[str, ...] = ()
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class ExpressionResult:
    """The model output for one expression.

    Attributes:
        index: The index of the expression in its dataset.
        record: The input record.
        prediction: The boxes and scores, in pixels of the original image.
        heatmap: The center point probability over the image, if requested and the model has MRCS.
        fusion_map: The saliency of the fused map in [0, 1], if requested.
        ranked_boxes: (Q, 5), the xyxy box and the score of every query, by descending score.
            It is None for an export of format 1.
    """

    index: int
    record: Record
    prediction: Prediction
    heatmap: np.ndarray | None = None
    fusion_map: np.ndarray | None = None
    ranked_boxes: np.ndarray | None = None


def build_input_sample(
    expressions: list[Expression], shape: tuple[int, int], original_shape: tuple[int, int]
) -> DetDataSample:
    """Pack the `expressions` of an image, with boxes in pixels of `shape` (height, width)."""
    boxes = torch.tensor([box for item in expressions for box in item.boxes]).view(-1, 4)
    labels = [index for index, item in enumerate(expressions) for _ in item.boxes]
    gt_instances = InstanceData(
        bboxes=boxes * torch.tensor(shape[::-1] * 2), labels=torch.tensor(labels).long()
    )
    sample = DetDataSample(expressions=expressions, gt_instances=gt_instances)
    texts = tuple(expression.text for expression in expressions)
    sample.set_metainfo({'text': texts, 'img_shape': shape, 'ori_shape': original_shape})
    return sample


def get_expressions(sample: DetDataSample) -> list[Expression]:
    """Return `sample.expressions`, or build them from the `text` of a plain MMDetection sample."""
    if 'expressions' in sample:
        return sample.expressions
    texts = [sample.text] if isinstance(sample.text, str) else sample.text
    return [Expression(Record(sample.get('img_path') or '', text, None), text) for text in texts]


def build_result_sample(result: ExpressionResult, original_shape: tuple[int, int]) -> DetDataSample:
    """Wrap `result` in a sample with `pred_instances` and, if annotated, `gt_instances`."""
    record, prediction = result.record, result.prediction
    sample = DetDataSample(result=result, pred_instances=_build_instances(prediction.boxes))
    sample.pred_instances.scores = torch.tensor(prediction.scores)
    if record.boxes is not None:
        sample.gt_instances = _build_instances(record.boxes)
    sample.set_metainfo(
        {'text': record.text, 'img_path': record.image, 'ori_shape': original_shape}
    )
    return sample


def _build_instances(boxes: Sequence[Box]) -> InstanceData:
    boxes_xyxy = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    return InstanceData(bboxes=boxes_xyxy, labels=torch.zeros(len(boxes), dtype=torch.long))
