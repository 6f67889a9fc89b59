"""Conversion of prediction tensors to results in image pixels, for models and ONNX exports."""

import re
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from irvg_mm.errors import IrvgError
from irvg_mm.models.task_modules.nms import apply_greedy_nms
from irvg_mm.records import Prediction
from irvg_mm.records.matching import HIT_IOU_THRESHOLD
from irvg_mm.structures import (
    Expression,
    ExpressionResult,
    HeatmapTextIndices,
    NetworkOutput,
    PredictionTensors,
    TextBatch,
)
from irvg_mm.structures.data_samples import build_result_sample
from irvg_mm.utils.boxes import Box

_CHUNK_SIZE = 128  # expressions per forward pass, which bounds memory
_TOKEN_COUNT_MULTIPLE = 8
_HEATMAP_UPSAMPLING = 8
_WORD_PATTERN = re.compile(r"\w+(?:[-'\u2019]\w+)*")
_MAX_WORD_LENGTH = 100  # in characters; bounds the search in a truncated text
_MIN_UNMATCHED_PROB = 0.5
_ARTICLES = ('a', 'an', 'the')

type _ImageShape = tuple[int, int]  # the original height and width


def predict_expressions(
    predict_tensors: Callable[[TextBatch], tuple[PredictionTensors, NetworkOutput | None]],
    texts: TextBatch,
    samples: Sequence[DetDataSample],
    threshold: float,
    tokenizer: Tokenizer,
    *,
    with_heatmaps: bool = False,
    pad_shapes: bool = False,
) -> list[DetDataSample]:
    """Run a model on chunks of expressions, and return one result sample per expression.

    Args:
        predict_tensors: The model, with its image features already bound.
        texts: The tokenized expressions of all `samples`.
        samples: One input sample per image.
        threshold: The minimum score of a present target.
        tokenizer: The tokenizer of `texts`, for mapping tokens back to words.
        with_heatmaps: Whether to add the center heatmap and the fusion map to the results.
        pad_shapes: Whether to pad chunks to a few shapes, since each shape needs a CUDA graph.
    """
    inputs = [(item, sample.ori_shape) for sample in samples for item in sample.expressions]
    result_samples = []
    for start in range(0, len(inputs), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        chunk = TextBatch(texts.tokens[rows], texts.padding[rows], texts.image_index[rows])
        if with_heatmaps:
            indices = torch.arange(len(chunk.tokens), device=chunk.tokens.device)
            chunk = chunk._replace(heatmap_indices=HeatmapTextIndices(indices, indices))
        elif pad_shapes:
            chunk = _pad_chunk(chunk)
        tensors, outputs = predict_tensors(chunk)
        heatmaps = _render_heatmaps(outputs) if outputs and with_heatmaps else None
        fields = [None if tensor is None else tensor.cpu() for tensor in tensors]
        if not all(field.isfinite().all() for field in fields if field is not None):
            raise IrvgError('the model predicted a box or a score that is not finite')
        for index, (expression, shape) in enumerate(inputs[rows]):
            row = PredictionTensors._make(
                None if field is None else field[index] for field in fields
            )
            prediction = _build_prediction(expression, shape, row, threshold, tokenizer)
            heatmap, fusion_map = heatmaps[index] if heatmaps else (None, None)
            ranked_boxes = _rank_boxes(row.other_boxes, row.own_scores, shape)
            result = ExpressionResult(
                expression.index, expression.record, prediction, heatmap, fusion_map, ranked_boxes
            )
            result_samples.append(build_result_sample(result, shape))
    return result_samples


def find_unmatched_words(
    text: str, mismatch_probs: Sequence[float], tokenizer: Tokenizer, min_count: int = 1
) -> tuple[str, ...]:
    """Return the words of `text` by descending per-token `mismatch_probs`, down to 0.5.

    The top `min_count` words are always included. Articles are skipped unless there is no other
    word.
    """
    spans = zip(tokenizer.encode(text).offsets, mismatch_probs, strict=False)
    probs_by_end = {end: prob for (_, end), prob in spans if prob > 0}
    word_probs: dict[str, float] = {}
    for match in _WORD_PATTERN.finditer(text[: max(probs_by_end, default=0) + _MAX_WORD_LENGTH]):
        ends = range(match.start() + 1, match.end() + 1)
        if probs := [probs_by_end[end] for end in ends if end in probs_by_end]:
            word_probs[match[0]] = max(word_probs.get(match[0], 0), *probs)
    words = sorted(word_probs, key=word_probs.__getitem__, reverse=True)
    words = [word for word in words if word.lower() not in _ARTICLES] or words
    unmatched_count = sum(word_probs[word] >= _MIN_UNMATCHED_PROB for word in words)
    return tuple(words[: max(unmatched_count, min_count)])


def select_alternatives(
    ranked_boxes: np.ndarray, predicted_boxes: Sequence[Box], max_count: int
) -> list[dict[str, list[float] | float]]:
    """Return up to `max_count` rows of `ranked_boxes` that survive NMS with `predicted_boxes`.

    `ranked_boxes` (Q, 5) holds (x1, y1, x2, y2, score) by descending score. Boxes are in pixels.
    """
    rows = ranked_boxes.tolist()
    boxes = [(x1, y1, x2, y2) for x1, y1, x2, y2, _ in rows]
    indices = apply_greedy_nms(boxes, HIT_IOU_THRESHOLD, max_count, predicted_boxes)
    return [{'box': rows[index][:4], 'score': rows[index][4]} for index in indices]


def _build_prediction(
    expression: Expression,
    shape: _ImageShape,
    row: PredictionTensors,
    threshold: float,
    tokenizer: Tokenizer,
) -> Prediction:
    score = row.scores.item()
    x1, y1, x2, y2 = _convert_to_pixels(row.boxes, shape).tolist()
    ranked_boxes = _rank_boxes(row.other_boxes, row.other_scores, shape)
    additional = () if ranked_boxes is None else ranked_boxes.tolist()
    mismatch_probs = [] if row.doubts is None else row.doubts.tolist()
    # A rejection at `threshold` reports at least one word. A later rejection, at a higher
    # threshold, reports only the words that reach `_MIN_UNMATCHED_PROB`.
    min_word_count = 1 if score < threshold else 0
    words = (
        find_unmatched_words(expression.text, mismatch_probs, tokenizer, min_word_count)
        if mismatch_probs
        else ()
    )
    return Prediction(
        expression.record.image,
        expression.record.text,
        present=score >= threshold,
        score=score,
        candidate=(x1, y1, x2, y2),
        extra={'truncated': True} if expression.truncated else {},
        other_detections=tuple((tuple(box), score * prob) for *box, prob in additional if prob > 0),
        mismatched_words=words,
    )


def _rank_boxes(
    boxes: Tensor | None, scores: Tensor | None, shape: _ImageShape
) -> np.ndarray | None:
    """Return rows of (x1, y1, x2, y2, score) in pixels, by descending score."""
    if boxes is None or scores is None:
        return None
    rows = np.column_stack([_convert_to_pixels(boxes, shape), scores.double().numpy(force=True)])
    return rows[np.argsort(-rows[:, 4], kind='stable')]


def _convert_to_pixels(boxes: Tensor, shape: _ImageShape) -> np.ndarray:
    return bbox_cxcywh_to_xyxy(boxes).clamp(0, 1).double().numpy(force=True) * (shape[::-1] * 2)


def _pad_chunk(texts: TextBatch) -> TextBatch:
    """Repeat the last text up to a power of two, and pad the length to a fixed multiple."""
    num_texts, num_tokens = texts.tokens.shape
    indices = torch.arange(1 << (num_texts - 1).bit_length(), device=texts.tokens.device)
    indices, margins = indices.clamp(max=num_texts - 1), (0, -num_tokens % _TOKEN_COUNT_MULTIPLE)
    tokens, padding = F.pad(texts.tokens, margins), F.pad(texts.padding, margins, value=True)
    return TextBatch(tokens[indices], padding[indices], texts.image_index[indices])


def _render_heatmaps(outputs: NetworkOutput) -> Sequence[tuple[np.ndarray | None, np.ndarray]]:
    """Return the center heatmap and the fusion map of each expression, cropped to the image."""
    features, _, padding, extent, _ = outputs.fused_map
    valid_mask = ~padding.flatten(1)[..., None]
    mean = (features * valid_mask).sum(1, keepdim=True) / valid_mask.sum(1, keepdim=True)
    saliency = ((features - mean) * valid_mask).float().square().sum(2)
    saliency = saliency / saliency.amax(1, keepdim=True).clamp(min=1e-9)
    fusion_maps = _upsample_and_crop(saliency.view_as(padding), extent)
    if outputs.heatmaps is None:
        return [(None, fusion_map) for fusion_map in fusion_maps]
    center_probs = outputs.heatmaps.logits.flatten(1).softmax(1).view_as(padding)
    return list(zip(_upsample_and_crop(center_probs, extent), fusion_maps, strict=True))


def _upsample_and_crop(grids: Tensor, extent: Tensor) -> list[np.ndarray]:
    """Upsample before cropping the padding, because an image can end inside a cell."""
    sizes = (extent * _HEATMAP_UPSAMPLING).ceil().long().tolist()
    return [
        cv2.resize(grid, None, fx=_HEATMAP_UPSAMPLING, fy=_HEATMAP_UPSAMPLING)[:height, :width]
        for grid, (width, height) in zip(grids.cpu().numpy(), sizes, strict=True)
    ]
