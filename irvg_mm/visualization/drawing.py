"""Draws boxes, heatmaps and captions on images, and encodes the results as JPEG."""

import base64
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from irvg_mm.errors import InputError
from irvg_mm.records import Prediction, Record
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.fileio import (
    CHECKSUM_PLACEHOLDER,
    OutputFile,
    atomic_write,
    embed_checksum,
    has_embedded_checksum,
    validate_output_paths,
)
from irvg_mm.visualization.text import TRUNCATION_NOTE, format_absence

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

GT_COLOR = '#22d65f'
PREDICTION_COLOR = '#2b9bff'
ABSENT_COLOR = '#ffa36b'
_PRESENT_TEXT_COLOR = '#7fb0ff'  # Lighter than PREDICTION_COLOR, for the dark background.
_NOTE_COLOR = '#aab2c0'
_BACKGROUND_COLOR = '#14181f'
_COLORMAP_STOPS = ((0, 0, 16), (106, 23, 110), (221, 81, 58), (252, 165, 10), (252, 255, 164))
_HEATMAP_OPACITY = 0.65

_MAX_IMAGE_SIZE = 32_000  # JPEG's limit is 65,500 pixels, which must include the caption.
_MAX_PANEL_SIZE = 1024  # A heatmap is a few dozen cells wide, so more pixels add no detail.
_MIN_RECORD_SIZE = 384
_SMALL_THUMBNAIL_SIZE = 320
_PANEL_GAP = 6
_MIN_CAPTION_WIDTH = 240
_MIN_FONT_SIZE = 14
_MAX_IMAGE_SLUG_LENGTH = 32
_MAX_TEXT_SLUG_LENGTH = 40
_MAX_PARAGRAPH_LINES = 6
_MAX_PARAGRAPH_LENGTH = 1000  # More characters than _MAX_PARAGRAPH_LINES can show.


def draw_prediction(
    image: np.ndarray,
    *,
    text: str,
    prediction: Prediction | None = None,
    gt_boxes: Sequence[Box] | None = None,
    notes: Sequence[str] = (),
    heatmaps: Mapping[str, np.ndarray] | None = None,
    min_size: int = 0,
    max_size: int | None = None,
) -> Image.Image:
    """Draw the boxes on an image, above a caption with the expression and the prediction.

    Args:
        image: (H, W, 3) uint8 BGR. It is placed at the top left corner of the result.
        text: The expression. The caption truncates it after six lines.
        prediction: Drawn in blue, and dashed if there are `gt_boxes`. The candidate box of a
            rejected target is dotted.
        gt_boxes: xyxy pixels, drawn in green. Empty means an absent target, and None no label.
        notes: Additional paragraphs of the caption.
        heatmaps: Probability maps by label, each (rows, columns) and covering exactly the image.
            Each is drawn on a copy of the image, in a panel to the right.
        min_size: The image is enlarged until its longer side has this many pixels.
        max_size: The image is reduced until its longer side has this many pixels.

    Returns:
        An RGB image, whose `info['panels']` maps each label to its panel without the caption.
    """
    long_side = min(max(min_size, *image.shape[:2]), max_size or _MAX_IMAGE_SIZE)
    annotated = draw_overlays(image, long_side=long_side, prediction=prediction, gt_boxes=gt_boxes)
    paragraphs = [(text, 'white'), *((note, _NOTE_COLOR) for note in notes)]
    if prediction is not None:
        color = _PRESENT_TEXT_COLOR if prediction.present else ABSENT_COLOR
        paragraphs.append((_format_result(prediction), color))
        if gt_boxes and prediction.candidate is not None:
            legend = 'prediction: dashed' if prediction.present else 'candidate: dotted'
            paragraphs.append((legend, color))
        if prediction.extra.get('truncated'):
            paragraphs.append((TRUNCATION_NOTE, ABSENT_COLOR))
    if gt_boxes is not None:
        count = len(gt_boxes)
        legend = {0: 'not present', 1: 'solid green'}.get(count, f'{count} in solid green')
        paragraphs.append((f'ground truth: {legend}', GT_COLOR))

    panels = {
        label: draw_overlays(image, long_side=long_side, heatmap=heatmap)
        for label, heatmap in (heatmaps or {}).items()
    }
    columns = [_add_caption(annotated, paragraphs)]
    columns += [_add_caption(panel, [(label, _NOTE_COLOR)]) for label, panel in panels.items()]
    visualization = _stack_horizontally(columns)
    visualization.info['panels'] = panels
    return visualization


def visualize_record(
    image: np.ndarray,
    record: Record,
    prediction: Prediction | None,
    *,
    centerpoint: np.ndarray | None = None,
    fusion_map: np.ndarray | None = None,
    max_size: int | None = None,
) -> Image.Image:
    """Call `draw_prediction` with the expression and the ground truth of `record`.

    `image` is (H, W, 3) uint8 BGR. The optional `centerpoint` and `fusion_map` heatmaps, both
    (rows, columns), each add a panel.
    """
    heatmaps = {}
    if fusion_map is not None:
        heatmaps['visual-linguistic map'] = fusion_map
    if centerpoint is not None:
        heatmaps[f'centerpoint (MRCS), peak {centerpoint.max():.2f}'] = centerpoint
    return draw_prediction(
        image,
        text=record.text,
        prediction=prediction,
        gt_boxes=record.boxes,
        heatmaps=heatmaps,
        min_size=_MIN_RECORD_SIZE,
        max_size=max_size or (_MAX_PANEL_SIZE if heatmaps else None),
    )


def draw_overlays(
    image: np.ndarray,
    *,
    long_side: int,
    prediction: Prediction | None = None,
    gt_boxes: Sequence[Box] | None = None,
    heatmap: np.ndarray | None = None,
) -> Image.Image:
    """Resize the (H, W, 3) BGR `image` to `long_side` pixels, and draw on it without a caption.

    Boxes are xyxy in the pixels of `image`. They are drawn after resizing, so they stay sharp.
    `heatmap` holds (rows, columns) probabilities that cover the image.
    """
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(
            f'image must be a (height, width, 3) uint8 array, got {image.shape} {image.dtype}'
        )
    height, width = image.shape[:2]
    scale = long_side / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    canvas = Image.fromarray(image[..., ::-1]).resize(size, Image.Resampling.LANCZOS)
    if heatmap is not None:
        canvas = Image.blend(canvas, _apply_colormap(heatmap, size), _HEATMAP_OPACITY)

    line_width = 2 + long_side // 400
    for box in gt_boxes or ():
        _draw_box(canvas, box, scale, GT_COLOR, line_width)
    # With ground truth, predictions are dashed and offset outwards, so that both stay visible.
    offset, dash_length = (line_width + 1, 4 * line_width) if gt_boxes else (0, 0)
    if prediction is not None:
        for box in reversed(prediction.boxes):  # The highest score is drawn on top.
            _draw_box(canvas, box, scale, PREDICTION_COLOR, line_width, offset, dash_length)
        if gt_boxes and not prediction.present and (candidate := prediction.candidate):
            _draw_box(canvas, candidate, scale, ABSENT_COLOR, line_width, offset, line_width)
    return canvas


@lru_cache(maxsize=16)
def load_font(size: int) -> Font:
    """Load DejaVu Sans if it is installed, since Pillow's default has few non-ASCII glyphs."""
    try:
        return ImageFont.truetype('DejaVuSans.ttf', size)
    except OSError:
        return ImageFont.load_default(size)


def get_visualization_output(
    directory: str | Path, line_number: int, record: Record, source_id: str = ''
) -> OutputFile:
    """Return the output file for a record, such as `directory`/0007_kitchen_the-red-mug.jpg.

    `line_number`, the record's 1-based position, makes the name unique within a run. If an earlier
    run used it for another `source_id`, a digest of the image and the text, that is appended.
    """
    image_slug = _slugify(PurePath(record.image).stem, _MAX_IMAGE_SLUG_LENGTH)
    parts = f'{line_number:04d}', image_slug, _slugify(record.text, _MAX_TEXT_SLUG_LENGTH)
    path = Path(directory, '_'.join(filter(None, parts)) + '.jpg')
    is_earlier_output = source_id and path.is_file() and has_embedded_checksum(path)
    if is_earlier_output and source_id.encode() not in path.read_bytes():
        path = path.with_stem(f'{path.stem}_{source_id}')
    return OutputFile(path, has_embedded_checksum)


def save_visualization(
    directory: Path,
    line_number: int,
    record: Record,
    image: Image.Image,
    *,
    source_id: str = '',
    overwrite: bool = False,
) -> Path:
    """Write `image` to the file that `get_visualization_output` names, and return its path."""
    output = get_visualization_output(directory, line_number, record, source_id)
    # The file names of a stream cannot be validated before it is read.
    validate_output_paths([output], (), overwrite)
    buffer = io.BytesIO()
    image.save(buffer, format='JPEG', quality=92, comment=f'{source_id} {CHECKSUM_PLACEHOLDER}')
    with atomic_write(output.path, 'wb') as file:
        file.write(embed_checksum(buffer.getvalue()))
    return output.path


def encode_data_uri(image: Image.Image, **jpeg_options: int) -> str:
    """Encode `image` as a JPEG data URI, with Pillow's `jpeg_options`."""
    buffer = io.BytesIO()
    image.save(buffer, 'jpeg', **jpeg_options)
    return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'


def encode_thumbnail(image: np.ndarray, max_size: int) -> str:
    """Reduce the BGR `image` to at most `max_size` pixels a side, and encode it as a data URI."""
    thumbnail = Image.fromarray(image[..., ::-1])
    thumbnail.thumbnail((max_size, max_size))
    # A small image is displayed enlarged, which exposes compression artifacts.
    if max(thumbnail.size) < _SMALL_THUMBNAIL_SIZE:
        return encode_data_uri(thumbnail, quality=90, subsampling=0)
    return encode_data_uri(thumbnail, quality=70)


def _format_result(prediction: Prediction) -> str:
    if len(scores := prediction.scores) > 1:
        return f'{len(scores)} boxes, scores {", ".join(f"{score:.2f}" for score in scores)}'
    result = 'present' if prediction.present else format_absence(prediction.unmatched)
    return result if prediction.score is None else f'{result}, score {prediction.score:.2f}'


def _apply_colormap(heatmap: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Normalize by the peak, since a diffuse distribution is near zero in every cell."""
    if heatmap.ndim != 2 or not heatmap.size:
        raise InputError(f'heatmap must be a (rows, columns) array, got {heatmap.shape}')
    values = np.nan_to_num(heatmap.astype(np.float64)).clip(0, 1)
    levels = Image.fromarray((values / (values.max() or 1) * 255).astype(np.uint8))
    levels = levels.resize(size, Image.Resampling.BILINEAR)
    stops = np.linspace(0, 255, len(_COLORMAP_STOPS))
    channels = [np.interp(range(256), stops, channel) for channel in np.transpose(_COLORMAP_STOPS)]
    levels.putpalette(np.stack(channels, axis=1).astype(np.uint8).tobytes())
    return levels.convert('RGB')


def _draw_box(
    canvas: Image.Image,
    box: Box,
    scale: float,
    color: str,
    line_width: int,
    offset: int = 0,
    dash_length: int = 0,
) -> None:
    """Draw an outline `offset` pixels outside the scaled `box`, clamped to the canvas."""
    top_left, bottom_right = np.sort(np.nan_to_num(np.reshape(box, (2, 2)) * scale).round(), axis=0)
    margin = offset + line_width + 1
    # Pillow's coordinates are inclusive. Clamping keeps a box outside the canvas visible.
    max_xy = np.subtract(canvas.size, 1)
    top_left = (top_left - margin).clip(0, (max_xy - line_width).clip(0))
    bottom_right = (bottom_right + margin - 1).clip(np.minimum(line_width, max_xy), max_xy)
    x1, y1, x2, y2 = map(int, (*top_left, *bottom_right))
    draw = ImageDraw.Draw(canvas)
    # A black border keeps the outline visible on a background of the same color.
    draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline='black', width=line_width + 2)
    if not dash_length:
        draw.rectangle((x1, y1, x2, y2), outline=color, width=line_width)
        return
    for x in range(x1, x2 + 1, dash_length + line_width):
        for y in (y1, y2 - line_width + 1):
            draw.rectangle((x, y, min(x + dash_length - 1, x2), y + line_width - 1), fill=color)
    for y in range(y1, y2 + 1, dash_length + line_width):
        for x in (x1, x2 - line_width + 1):
            draw.rectangle((x, y, x + line_width - 1, min(y + dash_length - 1, y2)), fill=color)


def _add_caption(image: Image.Image, paragraphs: list[tuple[str, str]]) -> Image.Image:
    """Append (text, color) `paragraphs` below `image`, widening a narrow image to fit them."""
    width = max(image.width, _MIN_CAPTION_WIDTH, image.height // 3)
    font_size = max(_MIN_FONT_SIZE, min(width, 2 * image.height) // 32)
    font, margin, line_height = load_font(font_size), font_size * 2 // 3, font_size * 4 // 3
    lines = [
        (line, color)
        for text, color in paragraphs
        for line in _wrap_text(text, font, width - 2 * margin)
    ]
    height = image.height + 2 * margin + line_height * len(lines)
    canvas = Image.new('RGB', (width, height), _BACKGROUND_COLOR)
    canvas.paste(image)
    draw = ImageDraw.Draw(canvas)
    for index, (line, color) in enumerate(lines):
        draw.text((margin, image.height + margin + index * line_height), line, color, font)
    return canvas


def _wrap_text(text: str, font: Font, max_width: int) -> list[str]:
    """Break `text` at spaces, or inside a word that is wider than `max_width` pixels."""
    words = unicodedata.normalize('NFC', text[:_MAX_PARAGRAPH_LENGTH]).split()
    remaining = ''.join(filter(str.isprintable, ' '.join(words)))
    lines: list[str] = []
    while remaining and len(lines) < _MAX_PARAGRAPH_LINES:
        end = 1
        while end < len(remaining) and font.getlength(remaining[: end + 1]) <= max_width:
            end += 1
        if end < len(remaining) and ' ' in remaining[1 : end + 1]:
            end = remaining.rindex(' ', 1, end + 1)
        lines.append(remaining[:end])
        remaining = remaining[end:].lstrip()
    if lines and (remaining or len(text) > _MAX_PARAGRAPH_LENGTH):
        lines[-1] = lines[-1][:-3] + '...'
    return lines


def _stack_horizontally(images: list[Image.Image]) -> Image.Image:
    """Concatenate `images`, which have equal widths, aligned at the top."""
    if len(images) == 1:
        return images[0]
    stride = images[0].width + _PANEL_GAP
    size = stride * len(images) - _PANEL_GAP, max(image.height for image in images)
    canvas = Image.new('RGB', size, _BACKGROUND_COLOR)
    for index, image in enumerate(images):
        canvas.paste(image, (index * stride, 0))
    return canvas


def _slugify(text: str, max_length: int) -> str:
    decomposed = unicodedata.normalize('NFKD', text[:_MAX_PARAGRAPH_LENGTH])
    words = re.findall('[a-z0-9]+', decomposed.encode('ascii', 'ignore').decode().lower())
    return '-'.join(words)[:max_length].rstrip('-')
