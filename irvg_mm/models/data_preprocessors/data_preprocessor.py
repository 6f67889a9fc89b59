"""Conversion of a dataloader batch to tensors on the model's device."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from mmengine.dist import all_reduce, get_world_size
from mmengine.model import BaseDataPreprocessor
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.utils.device import copy_to_device
from irvg_mm.records import Box, Record, is_plural
from irvg_mm.records.image_identity import normalize_image_path
from irvg_mm.structures import (
    Batch,
    Expression,
    HeatmapTextIndices,
    ImageBuckets,
    PaddedImages,
    Targets,
    TextBatch,
)
from irvg_mm.structures.data_samples import get_expressions
from irvg_mm.utils.text import detect_text_scripts

_LOGGER = logging.getLogger(__name__)
_SIZE_DIVISOR = 32  # the largest stride of a backbone
_PADDING_BOX = (0.25, 0.25, 0.75, 0.75)  # not degenerate, so that masked losses stay finite
_MAX_EDITED_TOKENS = 3  # a larger edit gets no token attribution loss


def get_padded_size(
    height: int, width: int, canvas: int, bucket_step: int | None
) -> tuple[int, int]:
    """Return (height, width): the long side is `canvas`, the other a `bucket_step` multiple."""
    if max(height, width) > canvas:
        raise InputError(
            f'the pipeline produced a {width}x{height} image, which does not fit '
            f'model.data_preprocessor.canvas={canvas}'
        )
    step = bucket_step or canvas
    short_side = min(math.ceil(min(height, width) / step) * step, canvas)
    return (short_side, canvas) if height <= width else (canvas, short_side)


def get_decode_size(canvas: int, decode_side: int | None) -> int | None:
    """Return the minimum long side of a downscaled JPEG decode, or None to decode at full size."""
    return max(decode_side, canvas) if decode_side else None


@MODELS.register_module()
class GroundingDataPreprocessor(BaseDataPreprocessor):
    """Pads and normalizes images on the device, and tokenizes texts.

    All data-dependent indices are computed here on the CPU, so that neither the network nor the
    loss synchronizes the device. Padding and decoding affect the features, so they are model
    settings and never depend on the batch.

    Args:
        tokenizer: That of the text tower. The model supplies it, `mean`, `std` and `stretch_to`.
        canvas: The size of the square that each image is padded to, with black.
        bucket_step: Pad the short side only to the next multiple of this, instead of to `canvas`.
        decode_side: Decode a large JPEG at 1/2, 1/4 or 1/8 scale, as long as its long side keeps
            at least this many pixels, and at least `canvas`.
        mean: The mean of each RGB channel, on a scale of 0 to 255.
        std: The matching standard deviation.
        stretch_to: The image tower's fixed input size, if any. Images are then resized, not padded.
        scripts: The writing systems of the training texts, such as 'Latin'. Training adds to them.

    Attributes:
        marks_edited_tokens: Whether targets include `edited_token_mask`. The detector enables it
            if one of its losses needs the mask.
    """

    mean: Tensor
    std: Tensor
    marks_edited_tokens = False
    _has_warned_of_truncation = False

    def __init__(
        self,
        *,
        tokenizer: Tokenizer,
        canvas: int,
        bucket_step: int | None = None,
        decode_side: int | None = None,
        mean: Sequence[float],
        std: Sequence[float],
        stretch_to: int | None = None,
        scripts: Sequence[str] = (),
    ) -> None:
        super().__init__(non_blocking=True)
        if bucket_step is not None and (
            bucket_step < 1 or bucket_step % _SIZE_DIVISOR or canvas % _SIZE_DIVISOR
        ):
            raise InputError(
                f'bucket_step is {bucket_step} and canvas is {canvas}; both must be multiples of '
                f'{_SIZE_DIVISOR}, so that the feature stride is the same in every bucket'
            )
        self.tokenizer = tokenizer
        self.scripts = set(map(str, scripts))
        self.stretch_to = stretch_to
        self.canvas = stretch_to or canvas
        self.bucket_step = None if stretch_to else bucket_step
        self.decode_side = get_decode_size(canvas, decode_side)
        self.register_buffer('mean', torch.tensor(mean), persistent=False)
        self.register_buffer('std', torch.tensor(std), persistent=False)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Convert the `inputs` and `data_samples` of `data`, one per image, to model arguments."""
        samples: list[DetDataSample] = data['data_samples']
        groups = [get_expressions(sample) for sample in samples]
        expressions = [expression for group in groups for expression in group]
        texts = [expression.text for expression in expressions]
        if training:
            self.scripts |= detect_text_scripts(texts)
            texts += [text for expression in expressions for text in expression.masked_texts]
        encodings = self.tokenizer.encode_batch_fast(texts)
        pairs = zip(texts, encodings, strict=True)
        truncated_texts = {text for text, encoding in pairs if encoding.overflowing}
        for sample, group in zip(samples, groups, strict=True):
            sample.expressions = [
                self._mark_truncated(item) if item.text in truncated_texts else item
                for item in group
            ]
        targets = heatmap_indices = None
        if training:
            gt_boxes = [
                boxes
                for sample, image in zip(samples, data['inputs'], strict=True)
                for boxes in _group_gt_boxes(sample, image)
            ]
            targets = self._build_targets(gt_boxes, expressions, encodings)
            heatmap_indices = self._build_heatmap_indices(gt_boxes, expressions)
        image_index = [index for index, group in enumerate(groups) for _ in group]
        text_batch = TextBatch(
            tokens=self._make_tensor([encoding.ids for encoding in encodings]),
            padding=self._make_tensor([encoding.attention_mask for encoding in encodings]) == 0,
            image_index=self._make_tensor(image_index),
            heatmap_indices=heatmap_indices,
        )
        image_paths = [normalize_image_path(group[0].record) for group in groups]
        token_lists = [tuple(item.ids[: sum(item.attention_mask)]) for item in encodings]
        batch = Batch(data['inputs'], image_paths, text_batch, token_lists)
        return {'inputs': batch, 'data_samples': samples, 'targets': targets}

    def pad_images(self, images: Sequence[Tensor]) -> PaddedImages | ImageBuckets:
        """Convert uint8 BGR `images` (3, height, width) on the CPU to the image tower's input."""
        if self.stretch_to:  # on the CPU, so that every device gets the same pixels
            size = self.stretch_to, self.stretch_to
            images = [
                F.interpolate(image[None], size, mode='bilinear', antialias=True)[0]
                for image in images
            ]
        indices_by_size = defaultdict(list)
        for index, image in enumerate(images):
            size = get_padded_size(image.shape[1], image.shape[2], self.canvas, self.bucket_step)
            indices_by_size[size].append(index)
        buckets = [
            self._pad_bucket(size, [images[index] for index in indices])
            for size, indices in indices_by_size.items()
        ]
        if len(buckets) == 1:
            return buckets[0]
        order = [index for indices in indices_by_size.values() for index in indices]
        inverse_order = sorted(range(len(order)), key=order.__getitem__)
        return ImageBuckets(buckets, self._make_tensor(inverse_order))

    def _pad_bucket(self, size: tuple[int, int], images: Sequence[Tensor]) -> PaddedImages:
        padded = torch.zeros((len(images), *size, 3), dtype=torch.uint8, device=self.device)
        for index, image in enumerate(images):
            _, height, width = image.shape
            padded[index, :height, :width] = copy_to_device(image.permute(1, 2, 0), self.device)
        # The permuted view has the channels-last memory format, which convolutions preserve.
        pixels = padded.flip(3).float().sub_(self.mean).div_(self.std).permute(0, 3, 1, 2)
        sizes = [(image.shape[2], image.shape[1]) for image in images]
        return PaddedImages(pixels, self._make_tensor(sizes))

    def _make_tensor(self, values: Sequence[object]) -> Tensor:
        return copy_to_device(torch.tensor(values), self.device)

    def _mark_truncated(self, expression: Expression) -> Expression:
        if expression.record.source and not self._has_warned_of_truncation:
            self._has_warned_of_truncation = True
            message = 'the expression exceeds max_tokens and is truncated; others may be too'
            _LOGGER.warning(f'{expression.record.location}: {message}')
        return replace(expression, truncated=True)

    def _build_heatmap_indices(
        self, gt_boxes: list[list[Box]], expressions: list[Expression]
    ) -> HeatmapTextIndices:
        # Without any target one text still runs, so that MRCS gets a zero gradient instead of None.
        present_rows = [index for index, boxes in enumerate(gt_boxes) if boxes] or [0]
        source_rows = [index for index, item in enumerate(expressions) for _ in item.masked_texts]
        masked_rows = range(len(expressions), len(expressions) + len(source_rows))
        text_indices = self._make_tensor([*present_rows, *masked_rows])
        return HeatmapTextIndices(text_indices, self._make_tensor(present_rows + source_rows))

    def _build_targets(
        self, gt_boxes: list[list[Box]], expressions: list[Expression], encodings: list[Encoding]
    ) -> Targets:
        counts = [len(boxes) for boxes in gt_boxes]
        max_count = max(*counts, 1)
        padded_boxes = [boxes + [_PADDING_BOX] * (max_count - len(boxes)) for boxes in gt_boxes]
        local_totals = sum(counts), len(counts), 0 in counts, max_count > 1
        totals = self._make_tensor([float(total) for total in local_totals])
        all_reduce(totals)
        box_count, expression_count = totals[:2].clamp(min=1) / get_world_size()
        records, edited_token_mask = [expression.record for expression in expressions], None
        if self.marks_edited_tokens:
            mask_rows = list(map(self._find_edited_tokens, records, encodings))
            edited_token_mask = self._make_tensor(mask_rows)
        valid_mask = [[index < count for index in range(max_count)] for count in counts]
        return Targets(
            boxes=bbox_xyxy_to_cxcywh(self._make_tensor(padded_boxes)),
            valid_mask=self._make_tensor(valid_mask),
            box_count=box_count,
            expression_count=expression_count,
            any_absent=totals[2] > 0,
            any_multiple=totals[3] > 0,
            edited_token_mask=edited_token_mask,
            is_plural=self._make_tensor([is_plural(record) for record in records]),
        )

    def _find_edited_tokens(self, record: Record, encoding: Encoding) -> list[bool]:
        """Mark the tokens by which a hard negative differs from its `source_text`.

        The record's text is compared, because a flip changes the expression but not its source.
        """
        source_text = record.extra.get('source_text')
        edited_indices: list[int] = []
        if isinstance(source_text, str) and not record.boxes and record.kind != 'swap':
            source_ids = self.tokenizer.encode(source_text).ids
            ids = self.tokenizer.encode(record.text).ids
            opcodes = SequenceMatcher(None, source_ids, ids, autojunk=False).get_opcodes()
            for tag, *_, start, end in opcodes:
                if tag != 'equal':
                    edited_indices.extend(range(start, end))
            if len(edited_indices) > _MAX_EDITED_TOKENS or len(ids) != sum(encoding.attention_mask):
                edited_indices = []
        return [index in edited_indices for index in range(len(encoding.ids))]


def _group_gt_boxes(sample: DetDataSample, image: Tensor) -> list[list[Box]]:
    """Return the normalized xyxy boxes of each expression in `sample`."""
    _, height, width = image.shape
    groups: list[list[Box]] = [[] for _ in sample.expressions]
    instances = sample.gt_instances
    boxes = getattr(instances.bboxes, 'tensor', instances.bboxes).tolist()
    for label, (x1, y1, x2, y2) in zip(instances.labels.tolist(), boxes, strict=True):
        groups[label].append((x1 / width, y1 / height, x2 / width, y2 / height))
    return groups
