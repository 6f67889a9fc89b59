import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageColor, ImageFont

from irvg_mm.errors import InputError
from irvg_mm.records import Prediction, Record
from irvg_mm.visualization.drawing import (
    ABSENT_COLOR,
    GT_COLOR,
    PREDICTION_COLOR,
    draw_prediction,
    get_visualization_output,
    load_font,
)

GRAY_LEVEL, HEIGHT, WIDTH = 90, 200, 300
GRAY_IMAGE = np.full((HEIGHT, WIDTH, 3), GRAY_LEVEL, np.uint8)


def draw_on_gray(box, present=True, **options):
    prediction = Prediction('a.jpg', 'a mug', present, 0.9 if present else 0.1, box)
    return draw_prediction(GRAY_IMAGE, text='a mug', prediction=prediction, **options)


def find_color_bounds(visualization, color, height=HEIGHT):
    """Return the xyxy bounds of the pixels of `color` above the caption, or None."""
    mask = (np.array(visualization)[:height] == ImageColor.getrgb(color)).all(axis=2)
    rows, columns = np.nonzero(mask)
    return (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) if rows.size else None


def draw_heatmap_panel(heatmap):
    visualization = draw_prediction(GRAY_IMAGE, text='a mug', heatmaps={'label': heatmap})
    return np.array(visualization)[:HEIGHT, -WIDTH:]


def get_file_name(number, image, text):
    return get_visualization_output('out', number, Record(image, text, None)).path.name


def test_draw_prediction_preserves_pixels_above_caption():
    image = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    pixels = np.array(draw_prediction(image, text='a mug', min_size=100))
    assert np.array_equal(pixels[:HEIGHT], image[..., ::-1])
    assert pixels[HEIGHT:].max() > 200


@pytest.mark.parametrize('scale', [1, 2])
def test_outline_lies_outside_box(scale):
    box = (10, 20, 16, 26)
    visualization = draw_on_gray(box, min_size=WIDTH * scale)
    x1, y1, x2, y2 = (scale * coordinate for coordinate in box)
    margin = 2 + scale
    expected = x1 - margin, y1 - margin, x2 + margin, y2 + margin
    assert find_color_bounds(visualization, PREDICTION_COLOR, HEIGHT * scale) == expected
    assert (np.array(visualization)[y1:y2, x1:x2] == GRAY_LEVEL).all()
    assert (GRAY_IMAGE == GRAY_LEVEL).all()


def test_draw_prediction_draws_every_box():
    first, second = (10, 10, 40, 40), (60, 10, 90, 40)
    prediction = Prediction('a.jpg', 'both', True, 0.9, first, other_detections=((second, 0.7),))
    visualization = draw_prediction(GRAY_IMAGE, text='both', prediction=prediction)
    colors = {visualization.getpixel((x1 - 2, y1)) for x1, y1, _, _ in (first, second)}
    assert colors == {ImageColor.getrgb(PREDICTION_COLOR)}


def test_exact_prediction_is_dashed_outside_solid_ground_truth():
    box = (10, 20, 110, 90)
    visualization = draw_on_gray(box, gt_boxes=[box])
    assert find_color_bounds(visualization, GT_COLOR) == (7, 17, 113, 93)
    inner, outer = ({visualization.getpixel((x, y)) for x in range(10, 110)} for y in (17, 14))
    assert inner == {ImageColor.getrgb(GT_COLOR)}
    assert outer == {ImageColor.getrgb(PREDICTION_COLOR), (0, 0, 0)}


def test_rejected_candidate_is_drawn_only_with_ground_truth():
    candidate = (50, 50, 90, 90)
    assert (np.array(draw_on_gray(candidate, present=False))[:HEIGHT] == GRAY_LEVEL).all()
    visualization = draw_on_gray(candidate, present=False, gt_boxes=[(5, 5, 20, 20)])
    assert find_color_bounds(visualization, ABSENT_COLOR) == (44, 44, 96, 96)
    assert find_color_bounds(visualization, PREDICTION_COLOR) is None


@pytest.mark.parametrize('box', [(5, 5, 5, 5), (300, 200, 300, 200), (-1e9, -9, 1e12, 1e12)])
def test_empty_and_oversized_boxes_are_visible(box):
    assert find_color_bounds(draw_on_gray(box), PREDICTION_COLOR)


def test_heatmap_is_brightest_at_center_of_peak_cell():
    heatmap = np.zeros((4, 6), np.float32)
    heatmap[1, 4] = 0.05
    brightness = draw_heatmap_panel(heatmap).sum(axis=2)
    center = np.argwhere(brightness == brightness.max()).mean(axis=0)
    assert center == pytest.approx([74.5, 224.5], abs=1)


@pytest.mark.parametrize('value', [0, np.nan])
def test_empty_heatmap_is_dark(value):
    assert draw_heatmap_panel(np.full((2, 3), value)).max() < GRAY_LEVEL


@pytest.mark.parametrize('shape', [(1, 1, 3), (900, 2, 3), (2, 900, 3)])
@pytest.mark.parametrize('text', ['mug ' * 50_000, '左の犬' * 99, 'é\0\n\udcff🐕'], ids=len)
def test_caption_fits_any_image_and_text(shape, text):
    caption = np.array(draw_prediction(np.zeros(shape, np.uint8), text=text))[shape[0] :]
    assert caption.shape[0] < 200
    assert caption.max() > 100
    assert caption[:, -3:].max() < 100


def test_caption_falls_back_to_default_font(monkeypatch):
    truetype = ImageFont.truetype

    def load_without_system_fonts(font, *args, **kwargs):
        return truetype('missing.ttf' if isinstance(font, str) else font, *args, **kwargs)

    monkeypatch.setattr(ImageFont, 'truetype', load_without_system_fonts)
    load_font.cache_clear()
    visualization = draw_prediction(GRAY_IMAGE, text='café 犬')
    load_font.cache_clear()
    assert np.array(visualization)[HEIGHT:].max() > 200


def test_draw_prediction_rejects_invalid_arrays():
    with pytest.raises(InputError, match='uint8'):
        draw_prediction(GRAY_IMAGE / 255, text='a mug')
    with pytest.raises(InputError, match='heatmap'):
        draw_heatmap_panel(np.ones(4))


def test_file_name_contains_image_and_text_slugs():
    assert get_file_name(7, '/x/Café.png', 'The red mug!') == '0007_cafe_the-red-mug.jpg'


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.text(), st.text())
def test_file_name_is_short_ascii_and_starts_with_number(number, image, text):
    name = get_file_name(number, f'../{image}', text * 20)
    assert len(name) < 90
    assert int(re.fullmatch(r'(\d+)(_[a-z0-9-]+){0,2}\.jpg', name)[1]) == number
