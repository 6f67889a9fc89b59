"""Data transforms. Each makes one random decision per image, independent of the labels.

Transforms take and return the `results` dict of `build_pipeline_input`; boxes are normalized xyxy.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, override

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from irvg_mm.errors import InputError
from irvg_mm.language import flip_expression, mask_references, mentions_position
from irvg_mm.records import Record
from irvg_mm.records.photos import DecodedImage
from irvg_mm.records.validation import find_size_error
from irvg_mm.structures import Expression
from irvg_mm.structures.data_samples import build_input_sample
from irvg_mm.utils.boxes import Box

# MMCV's convention, which lets its color transforms run in these pipelines.
Results = dict[str, Any]

_LUMA_WEIGHTS_BGR = np.array([0.114, 0.587, 0.299])
# Bilinear interpolation skips pixels below this scale, so area interpolation is used.
_MIN_BILINEAR_SCALE = 0.5
_MMDET_GEOMETRY_KEYS = ('homography_matrix', 'flip', 'pad_shape')


def build_pipeline_input(
    image: DecodedImage,
    expressions: list[Expression],
    rng: random.Random | None = None,
    protected_boxes: list[Box] | None = None,
) -> Results:
    """Build the `results` dict that a pipeline takes.

    Args:
        image: Its pixels are (H, W, 3) uint8 BGR.
        expressions: The expressions for this image.
        rng: The generator for all random decisions of the pipeline.
        protected_boxes: Normalized xyxy boxes that a crop must contain.
    """
    return {
        'img': image.pixels,
        'ori_shape': (image.height, image.width),
        'expressions': expressions,
        'protected_boxes': protected_boxes or [],
        'rng': rng or random.Random(0),
    }


def check_image_size(record: Record, image: DecodedImage) -> None:
    """Raise `InputError` if `record` declares a size that differs from that of `image`."""
    if message := find_size_error(record, image.width, image.height):
        raise InputError(f'{record.location}: {message}')


def _transform_boxes(results: Results, transform_box: Callable[[Box], Box]) -> None:
    results['protected_boxes'] = [transform_box(box) for box in results['protected_boxes']]
    results['expressions'] = [
        replace(expression, boxes=tuple(map(transform_box, expression.boxes)))
        for expression in results['expressions']
    ]


@TRANSFORMS.register_module()
class TextAwareFlip(BaseTransform):
    """Flips the image horizontally with probability `prob`, and swaps "left" and "right".

    An image is not flipped if any of its expressions cannot be flipped safely.
    """

    def __init__(self, *, prob: float = 0.5) -> None:
        self.prob = prob

    @override
    def transform(self, results: Results) -> Results:
        if results['rng'].random() >= self.prob:
            return results
        texts = [flip_expression(expression.text) for expression in results['expressions']]
        if None in texts:
            return results
        if any(expression.masked_texts for expression in results['expressions']):
            raise InputError('the pipeline must have MaskReferences after TextAwareFlip')
        results['img'] = cv2.flip(results['img'], 1)
        results['expressions'] = [
            replace(expression, text=text)
            for expression, text in zip(results['expressions'], texts, strict=True)
        ]
        _transform_boxes(results, lambda box: (1 - box[2], box[1], 1 - box[0], box[3]))
        return results


@TRANSFORMS.register_module()
class TextAwareCrop(BaseTransform):
    """Takes a random crop that contains every target, unless an expression mentions a position.

    Args:
        prob: The probability of cropping.
        min_fraction: The minimum fraction of the width, and of the height, that is kept.
    """

    def __init__(self, *, prob: float = 0.5, min_fraction: float = 0.6) -> None:
        self.prob = prob
        self.min_fraction = min_fraction

    @override
    def transform(self, results: Results) -> Results:
        if results['rng'].random() >= self.prob:
            return results
        if any(mentions_position(expression.text) for expression in results['expressions']):
            return results
        height, width = results['img'].shape[:2]
        left, right = self._sample_interval(results, axis=0, size=width)
        top, bottom = self._sample_interval(results, axis=1, size=height)
        results['img'] = results['img'][top:bottom, left:right]

        def crop_box(box: Box) -> Box:
            x1, x2 = ((x * width - left) / (right - left) for x in box[0::2])
            y1, y2 = ((y * height - top) / (bottom - top) for y in box[1::2])
            return x1, y1, x2, y2

        _transform_boxes(results, crop_box)
        return results

    def _sample_interval(self, results: Results, axis: int, size: int) -> tuple[int, int]:
        """Sample a pixel range along `axis` (0 is x) that contains all protected boxes."""
        rng, boxes = results['rng'], results['protected_boxes']
        low = max(int(np.floor(min(box[axis] for box in boxes) * size)), 0)
        high = min(int(np.ceil(max(box[axis + 2] for box in boxes) * size)), size)
        length = rng.randint(max(high - low, int(np.ceil(self.min_fraction * size)), 1), size)
        start = rng.randint(max(high - length, 0), min(low, size - length))
        return start, start + length


@TRANSFORMS.register_module()
class ResizeLongSide(BaseTransform):
    """Resizes the image so that its long side is `size`, or a random one of several sizes."""

    def __init__(self, *, size: int | Sequence[int]) -> None:
        self.sizes = [size] if isinstance(size, int) else list(size)

    @override
    def transform(self, results: Results) -> Results:
        height, width = results['img'].shape[:2]
        scale = results['rng'].choice(self.sizes) / max(height, width)
        if scale != 1:
            size = max(round(width * scale), 1), max(round(height * scale), 1)
            interpolation = cv2.INTER_AREA if scale < _MIN_BILINEAR_SCALE else cv2.INTER_LINEAR
            results['img'] = cv2.resize(results['img'], size, interpolation=interpolation)
        return results


@TRANSFORMS.register_module()
class ColourJitter(BaseTransform):
    """Jitters brightness, contrast and saturation, but not hue, which expressions refer to.

    Args:
        prob: The probability of applying the jitter.
        strength: Each factor is sampled from [1 - strength, 1 + strength].
    """

    def __init__(self, *, prob: float = 0.8, strength: float = 0.4) -> None:
        self.prob = prob
        self.strength = strength

    @override
    def transform(self, results: Results) -> Results:
        rng, image = results['rng'], results['img']
        if rng.random() >= self.prob:
            return results
        brightness, contrast, saturation = (
            rng.uniform(1 - self.strength, 1 + self.strength) for _ in range(3)
        )
        # All three are affine in the pixel value, so one matrix applies them together.
        matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS_BGR)
        offset = np.full((3, 1), (1 - contrast) * (_LUMA_WEIGHTS_BGR @ cv2.mean(image)[:3]))
        results['img'] = cv2.transform(image, brightness * np.hstack([matrix, offset]))
        return results


@TRANSFORMS.register_module()
class MaskReferences(BaseTransform):
    """Applies the masked reference augmentation (section 3.1 of the paper) to positives.

    Args:
        count: The maximum number of variants per expression.
        mask_token: The replacement for a masked word, such as '[MASK]'. None deletes the word.
        tagger: The part-of-speech tagger: 'pattern', or 'perceptron', which needs NLTK's data.
    """

    def __init__(
        self, *, count: int = 3, mask_token: str | None = None, tagger: str = 'pattern'
    ) -> None:
        self.count = count
        self.mask_token = mask_token
        self.tagger = tagger

    @override
    def transform(self, results: Results) -> Results:
        mask_text = partial(
            mask_references, count=self.count, mask_token=self.mask_token, tagger=self.tagger
        )
        results['expressions'] = [
            replace(expression, masked_texts=tuple(mask_text(expression.text, results['rng'])))
            if expression.boxes
            else expression
            for expression in results['expressions']
        ]
        return results


@TRANSFORMS.register_module()
class PackGroundingInputs(BaseTransform):
    """Packs `inputs`, the unpadded (3, H, W) uint8 BGR image, and its `data_samples`."""

    @override
    def transform(self, results: Results) -> Results:
        if any(key in results for key in _MMDET_GEOMETRY_KEYS):
            raise InputError(
                'the pipeline has a geometric transform of MMDetection, which does not update '
                'expressions or their boxes; use TextAwareFlip, TextAwareCrop and ResizeLongSide'
            )
        image = results['img']
        if image.dtype != np.uint8:
            image = image.round().clip(0, 255).astype(np.uint8)
        return {
            'inputs': torch.from_numpy(np.require(image, requirements=['C', 'W'])).permute(2, 0, 1),
            'data_samples': build_input_sample(
                results['expressions'], image.shape[:2], results['ori_shape']
            ),
        }
