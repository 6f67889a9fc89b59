import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.registry import TRANSFORMS

from irvg_mm.datasets import (
    ColourJitter,
    Expression,
    MaskReferences,
    PackGroundingInputs,
    ResizeLongSide,
    TextAwareCrop,
    TextAwareFlip,
)
from irvg_mm.datasets.transforms import build_pipeline_input
from irvg_mm.errors import InputError
from irvg_mm.records import Record
from irvg_mm.records.photos import DecodedImage


def make_results(texts, box=(10, 20, 50, 60), size=(200, 100), seed=0):
    """Build an image with a white box, the target of the first text. The others are absent."""
    image = np.zeros((*size[::-1], 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    target = tuple(np.divide(box, size * 2))
    expressions = [
        Expression(Record('image', text, None), text, () if index else (target,))
        for index, text in enumerate(texts)
    ]
    return build_pipeline_input(
        DecodedImage.from_array(image), expressions, random.Random(seed), [target]
    )


def make_interval_strategy(size, min_length=12):
    return st.tuples(st.integers(0, size - min_length), st.integers(min_length, size)).map(
        lambda pair: (pair[0], min(sum(pair), size))
    )


@settings(derandomize=True, deadline=None)
@given(make_interval_strategy(200), make_interval_strategy(100), st.integers(0, 1000))
def test_geometric_transforms_keep_boxes_aligned_with_pixels(x_range, y_range, seed):
    (x1, x2), (y1, y2) = x_range, y_range
    results = make_results(['a dog', 'a cat'], (x1, y1, x2, y2), seed=seed)
    cropped = TextAwareCrop(prob=1, min_fraction=0.2)(results)
    assert (cropped['img'][..., 0] > 0).sum() == (x2 - x1) * (y2 - y1)
    results = TextAwareFlip()(ResizeLongSide(size=[90, 300])(cropped))
    height, width, _ = results['img'].shape
    rows, columns = np.nonzero(results['img'][..., 0] > 127)
    pixel_box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    target, absent = results['expressions']
    assert max(height, width) in (90, 300)
    assert np.multiply(target.boxes[0], (width, height) * 2) == pytest.approx(pixel_box, abs=1.01)
    assert absent.boxes == ()


def test_flip_updates_all_texts_and_is_its_own_inverse():
    flip, original = TextAwareFlip(prob=1), make_results(['left dog', 'the rightmost bright cat'])
    once = flip(dict(original))
    texts = [expression.text for expression in once['expressions']]
    assert texts == ['right dog', 'the leftmost bright cat']
    assert once['expressions'][0].boxes[0] == pytest.approx((0.75, 0.2, 0.95, 0.6))
    twice = flip(once)
    assert np.array_equal(twice['img'], original['img'])
    assert twice['expressions'][0].boxes[0] == pytest.approx(original['expressions'][0].boxes[0])


@pytest.mark.parametrize(
    ('transform', 'text'),
    [(TextAwareFlip(prob=1), 'a cat right behind it'), (TextAwareCrop(prob=1), 'the top cat')],
)
def test_transform_is_skipped_if_any_text_is_unsafe(transform, text):
    original = make_results(['a dog', text])
    results = transform(dict(original))
    assert results['img'] is original['img'] and results['expressions'] == original['expressions']


def test_color_jitter_matches_sequential_reference():
    results = make_results(['a dog'], seed=1)
    image = results['img'] = np.random.default_rng(0).integers(90, 140, (8, 8, 3), dtype=np.uint8)
    rng = random.Random(1)
    rng.random()  # The transform's first sample decides whether it applies.
    brightness, contrast, saturation = (rng.uniform(0.6, 1.4) for _ in range(3))
    gray = (image @ [0.114, 0.587, 0.299])[..., None]
    expected = gray + saturation * (image - gray)
    expected = brightness * (gray.mean() + contrast * (expected - gray.mean()))
    np.testing.assert_allclose(ColourJitter(prob=1)(results)['img'], expected, atol=1)


def test_masking_applies_only_to_targets_and_must_follow_flip():
    results = MaskReferences()(make_results(['the big dog on the left', 'the big cat on the left']))
    assert [len(expression.masked_texts) for expression in results['expressions']] == [3, 0]
    with pytest.raises(InputError, match='MaskReferences after TextAwareFlip'):
        TextAwareFlip(prob=1)(results)


def test_packing_rejects_mmdetection_geometric_transform():
    with pytest.raises(InputError, match='geometric transform'):
        PackGroundingInputs()(TRANSFORMS.get('RandomFlip')(prob=1.0)(make_results(['left dog'])))
