"""Writes video frames with their predicted boxes as an H.264 file."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from irvg_mm.utils.fileio import (
    OutputFile,
    atomic_write,
    make_checksummed_output,
    write_checksum_file,
)
from irvg_mm.utils.video_io import VideoFrame
from irvg_mm.visualization.drawing import PREDICTION_COLOR, load_font

_PredictionLines = Sequence[Mapping[str, Any]]

_COLORS = PREDICTION_COLOR, '#ffd23f', '#ff7eb6', '#5ee6c8', '#ffa36b', '#c3a6ff'
_TIME_BASE = Fraction(1, 1000)
_MAX_LABEL_LENGTH = 40
_MAX_STEM_LENGTH = 60
_MIN_FONT_SIZE = 12


def get_video_output(directory: str | Path, input_path: str | Path) -> OutputFile:
    """Return the output file in `directory` for the video at `input_path`."""
    path = Path(directory, f'{Path(input_path).stem[:_MAX_STEM_LENGTH]}_boxes.mp4')
    return make_checksummed_output(path, _get_producer_id(input_path))


@contextmanager
def open_video_writer(
    output_path: Path, input_path: str | Path
) -> Iterator[Callable[[VideoFrame, _PredictionLines], None]]:
    """Write `output_path` atomically, as the annotated copy of the video at `input_path`.

    Yields:
        A function that takes a frame and its prediction lines, and encodes it at its timestamp.
    """
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

    with atomic_write(output_path, 'wb') as file, av.open(file, 'w', format='mp4') as container:
        # Without lookahead, the encoder buffers no frames.
        options = {'preset': 'veryfast', 'tune': 'zerolatency'}
        stream = container.add_stream('libx264', options=options)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.time_base = _TIME_BASE
        # Without tags, players guess the color matrix from the frame size.
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        previous_pts = -1

        def write_frame(frame: VideoFrame, lines: _PredictionLines) -> None:
            nonlocal previous_pts
            image, is_first = _draw_boxes(frame.pixels, lines), previous_pts < 0
            if is_first:  # Players require even dimensions.
                encoder.width, encoder.height = (size + size % 2 for size in image.size)
            pts = max(previous_pts + 1, round(frame.time / _TIME_BASE))
            av_frame = av.VideoFrame.from_image(image).reformat(
                encoder.width,
                encoder.height,
                'yuv420p',
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            av_frame.pts, av_frame.time_base = pts, _TIME_BASE
            for packet in stream.encode(av_frame):
                # Only the last packet's duration is used. Without it, that frame is barely shown.
                packet.duration = round(1 / _TIME_BASE) if is_first else pts - previous_pts
                container.mux(packet)
            previous_pts = pts

        yield write_frame
        container.mux(stream.encode(None))
    write_checksum_file(output_path, _get_producer_id(input_path))


def _get_producer_id(input_path: str | Path) -> str:
    """Hash the full path, so that videos with the same stem cannot replace each other's output."""
    return f'predict {hashlib.sha256(os.fsencode(Path(input_path).resolve())).hexdigest()[:16]}'


def _draw_boxes(pixels: np.ndarray, lines: _PredictionLines) -> Image.Image:
    """Draw on BGR `pixels`. An expression's color depends on its index, so it is stable in time."""
    image = Image.fromarray(pixels[..., ::-1])
    font_size = max(_MIN_FONT_SIZE, min(image.size) // 32)
    draw, font = ImageDraw.Draw(image), load_font(font_size)
    line_width, labels = font_size // 6, []
    for line, color in zip(lines, cycle(_COLORS)):
        text = ''.join(filter(str.isprintable, line['text']))[:_MAX_LABEL_LENGTH]
        for box, score in zip(line.get('boxes', ()), line.get('scores', ()), strict=True):
            # A black border keeps the outline visible on any background.
            draw.rectangle(np.add(box, (-1, -1, 1, 1)).tolist(), None, 'black', line_width + 2)
            draw.rectangle(box, None, color, line_width)
            labels.append((score, text, box, color))
    # Labels are opaque and drawn last, so neither the background nor an outline obscures them.
    padding, height = font_size // 4, font_size * 4 // 3
    occupied = np.zeros((image.height, image.width), bool)
    for score, text, box, color in sorted(labels, key=lambda label: -label[0]):
        while text and font.getlength(f'{text} {score:.2f}') + 2 * padding > image.width:
            text = text[:-1]
        label = f'{text} {score:.2f}'
        width = round(font.getlength(label)) + 2 * padding
        x = max(0, min(round(box[0]), image.width - width))
        y = _find_free_rows(occupied[:, x : x + width], round(box[1]) - height, height)
        if y is not None:
            occupied[y : y + height, x : x + width] = True
            draw.rectangle((x, y, x + width - 1, y + height - 1), color, outline='black')
            draw.text((x + padding, y + height / 2), label, 'black', font, anchor='lm')
    return image


def _find_free_rows(occupied: np.ndarray, preferred_y: int, row_count: int) -> int | None:
    """Return the y nearest to `preferred_y` at which `row_count` rows of `occupied` are False."""
    cumulative_counts = np.cumsum(np.r_[0, occupied.any(axis=1)])
    starts = np.flatnonzero(cumulative_counts[row_count:] == cumulative_counts[:-row_count])
    return int(starts[np.abs(starts - preferred_y).argmin()]) if starts.size else None
