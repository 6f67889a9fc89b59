"""Frame-by-frame video decoding with PyAV, which is an optional dependency."""

from __future__ import annotations

import math
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from importlib.util import find_spec
from itertools import dropwhile
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from irvg_mm.errors import InputError
from irvg_mm.utils.video_truncation import is_truncated

if TYPE_CHECKING:
    import av
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

VIDEO_SUFFIXES = (
    *('.mp4', '.m4v', '.mov', '.3gp', '.mkv', '.webm', '.avi'),
    *('.mpg', '.mpeg', '.ts', '.mts', '.m2ts', '.flv', '.wmv', '.ogv'),
)
DEFAULT_FRAME_INTERVAL = 1.0  # seconds

_MAX_PIXELS = 8192 * 8192
_MAX_ENCODED_SIZE = 16384  # x264's limit for the width and the height
_CONTAINER_OPTIONS = {
    # Excludes playlist formats, which could make FFmpeg open other files or network connections.
    'format_whitelist': 'mov,matroska,avi,mpeg,mpegts,flv,asf,ogg',
    'protocol_whitelist': 'none',
    # Continues a stream of concatenated MPEG-TS files where its packet identifier (PID) changes.
    'merge_pmt_versions': '1',
}
_DURATION_TOLERANCE = 0.25  # seconds by which an intact file may be shorter than its header states
_MAX_TIMESTAMP_JITTER = Fraction(1, 10)  # seconds; as in FFmpeg, a larger step back is a restart
# In MPEG streams, FFmpeg also takes a gap of over 10 seconds for a restart. Its demuxers report a
# restart from a late timestamp as a 33-bit wraparound, which is a gap of about 26 hours.
_MAX_TIMESTAMP_GAPS = {'mpeg': 10, 'mpegts': 10}
_MAX_PACKETS_BEFORE_JOIN = 3  # The parser attaches a flag to a slightly earlier packet.
_DEFAULT_FRAME_RATE = Fraction(25)
_MAX_PIXEL_ASPECT_RATIO = 4
_TIME_DECIMALS = 6


class VideoFrame(NamedTuple):
    """A decoded frame.

    Attributes:
        frame_index: Zero-based index, which also counts the skipped frames.
        time: Presentation time in seconds, relative to the first frame.
        pixels: BGR uint8 array of shape (H, W, 3), in display orientation.
    """

    frame_index: int
    time: float
    pixels: np.ndarray


def is_video_path(path: object) -> bool:
    """Return whether `path` is a string or a `Path` that ends in one of `VIDEO_SUFFIXES`."""
    return isinstance(path, str | Path) and str(path).lower().endswith(VIDEO_SUFFIXES)


def check_video(path: str | Path, every: float, *, will_encode: bool = False) -> None:
    """Raise `InputError` unless `every` is a valid interval and `path` has a decodable frame.

    With `will_encode`, the frame must also be within the size limit of the H.264 encoder.
    """
    if not isinstance(every, Real) or not 0 <= every < math.inf:
        raise InputError(f'every must be a number of seconds, or 0 for all frames, got {every!r}')
    if find_spec('av') is None:
        raise InputError(f'{path}: reading videos requires PyAV: pip install ".[video]"')
    with closing(_iter_timed_frames(path)) as frames:
        frame, _, width = next(frames)
    with _convert_color_errors(path):
        frame.reformat(format='bgr24')
    if will_encode and max(width, frame.height) > _MAX_ENCODED_SIZE:
        raise InputError(
            f'{path}: cannot write an annotated video of {width}x{frame.height} pixels; the limit '
            f'is {_MAX_ENCODED_SIZE:,} per side, so omit --out-dir'
        )


def read_frames(path: str | Path, interval: float) -> Generator[VideoFrame, None, None]:
    """Yield the first frame at or after each multiple of `interval` seconds, each at most once.

    A truncated or corrupt file raises `InputError` after its decodable frames are yielded.
    """
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()  # Shared, since its HDR lookup table takes seconds to compute.
    exact_interval, next_time = Fraction(str(interval)), Fraction()
    with closing(_iter_timed_frames(path)) as frames:
        for index, (frame, time, width) in enumerate(frames):
            if index == 0:
                display_matrix = _get_display_matrix(frame)
            if time >= next_time:
                next_time = (time // exact_interval + 1) * exact_interval if interval else time
                with _convert_color_errors(path):
                    pixels = _convert_to_bgr(frame, width, reformatter)
                pixels = _apply_display_matrix(pixels, display_matrix)
                yield VideoFrame(index, round(float(time), _TIME_DECIMALS), pixels)


def _iter_timed_frames(
    path: str | Path,
) -> Generator[tuple[av.VideoFrame, Fraction, int], None, None]:
    """Yield each frame, its time since the first frame, and its width in square pixels."""
    with _open_container(path) as container:
        stream = cast('av.VideoStream | None', container.streams.best('video'))
        if stream is None or stream.codec_context is None:
            raise InputError(f'{path}: the file has no decodable video stream')
        stream.codec_context.options = {'max_pixels': str(_MAX_PIXELS)}
        time = None
        try:
            for frame, time in _assign_times(_decode_frames(container, stream), stream):
                yield frame, time, _get_square_pixel_width(frame, stream)
            if is_truncated(Path(path), container.format.name):
                raise EOFError
        except EOFError:
            if time is not None:
                raise InputError(
                    f'{path}: the video is truncated or corrupt after {float(time):.2f} s; '
                    'the earlier frames were processed'
                ) from None
        if time is None:
            raise InputError(
                f'{path}: no frame can be decoded; the video is empty or corrupt, '
                f'or its frames exceed the limit of {_MAX_PIXELS:,} pixels'
            )


@contextmanager
def _open_container(path: str | Path) -> Iterator[InputContainer]:
    import av

    if not Path(path).is_file():
        raise InputError(f'{path}: no such file; a video cannot be a directory, a pipe or a URL')
    try:
        file = Path(path).open('rb')  # noqa: SIM115
    except OSError as error:
        raise InputError(f'{path}: cannot read: {error.strerror}') from None
    with file:
        try:
            options = {'max_pixels': str(_MAX_PIXELS)}
            # Only the MPEG-TS demuxer uses `merge_pmt_versions`.
            with warnings.catch_warnings(action='ignore', category=av.error.UnusedOptionWarning):
                container = av.open(
                    file, 'r', options=options, container_options=_CONTAINER_OPTIONS
                )
        except (av.FFmpegError, OSError):
            raise InputError(f'{path}: not a video file, or truncated before its index') from None
        with container:
            yield container


def _decode_frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Yield the frames of `stream`, and raise `EOFError` where it is truncated or corrupt."""
    import av

    def decode_packets() -> Iterator[av.VideoFrame]:
        try:
            for packet in _demux_packets(container, stream):
                yield from stream.decode(packet)
        except (av.FFmpegError, EOFError, OSError):
            with suppress(av.FFmpegError, EOFError):
                yield from stream.decode(None)  # Flush the frames buffered in the decoder.
            raise EOFError from None

    # A recording may start between keyframes, so its first frames can lack their references.
    for frame in dropwhile(attrgetter('is_corrupt'), decode_packets()):
        if frame.is_corrupt:
            raise EOFError
        yield frame


def _demux_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """Yield the packets of `stream`, and raise `EOFError` where the demuxer reports damage."""
    import av

    # MPEG-TS also flags a packet where two intact files were concatenated. A keyframe follows it.
    max_suspect_count = _MAX_PACKETS_BEFORE_JOIN if container.format.name == 'mpegts' else 0
    suspect_count = 0
    end_time = last_timestamp = max_timestamp_gap = 0.0
    for packet in container.demux():
        is_video_packet = packet.stream_index == stream.index
        if packet.pts is not None:
            time_base = _to_fraction(packet.time_base)
            timestamp = float(packet.pts * time_base)
            end_time = max(end_time, timestamp + (packet.duration or 0) * float(time_base))
            if is_video_packet:
                max_timestamp_gap = max(max_timestamp_gap, timestamp - last_timestamp)
                last_timestamp = max(last_timestamp, timestamp)
        if is_video_packet:
            is_suspect = packet.is_corrupt or (suspect_count and not packet.is_keyframe)
            suspect_count = suspect_count + 1 if is_suspect else 0
            if suspect_count > max_suspect_count:
                raise EOFError
            yield packet
    # A demuxer may stop without an error, so compare with the duration in the header.
    duration = (container.duration or 0) / av.time_base
    if suspect_count or (
        end_time and end_time + max(_DURATION_TOLERANCE, max_timestamp_gap) < duration
    ):
        raise EOFError


def _assign_times(
    frames: Iterator[av.VideoFrame], stream: av.VideoStream
) -> Iterator[tuple[av.VideoFrame, Fraction]]:
    """Pair each frame with a non-decreasing time in seconds, which starts at 0.

    A frame follows the previous one directly if it has no timestamp, or if the timestamps restart
    there, as they do in concatenated files.
    """
    time_base = _to_fraction(stream.time_base)
    default_duration = 1 / _to_fraction(stream.guessed_rate or _DEFAULT_FRAME_RATE)
    max_gap = _MAX_TIMESTAMP_GAPS.get(stream.container.format.name, math.inf)
    time = end_time = Fraction()
    offset: Fraction | None = None
    for frame in frames:
        # AVI stores only decoding timestamps, which B-frames put out of presentation order.
        is_reordered = stream.container.format.name == 'avi' and stream.codec_context.has_b_frames
        if frame.pts is None or is_reordered:
            time, duration = end_time, default_duration
        else:
            timestamp = frame.pts * time_base
            min_time, max_time = time - _MAX_TIMESTAMP_JITTER, end_time + max_gap
            if offset is None or not min_time <= timestamp + offset <= max_time:
                offset = end_time - timestamp
            time = max(time, timestamp + offset)
            duration = frame.duration * time_base or default_duration
        end_time = time + duration
        yield frame, time


def _to_fraction(ratio: Any) -> Fraction:
    """Convert a PyAV rational, whose type depends on the PyAV version."""
    return Fraction(ratio.numerator, ratio.denominator)


def _get_square_pixel_width(frame: av.VideoFrame, stream: av.VideoStream) -> int:
    aspect_ratio = _to_fraction(stream.sample_aspect_ratio or Fraction(1))
    is_valid_aspect_ratio = 1 / _MAX_PIXEL_ASPECT_RATIO <= aspect_ratio <= _MAX_PIXEL_ASPECT_RATIO
    return max(round(frame.width * aspect_ratio), 1) if is_valid_aspect_ratio else frame.width


@contextmanager
def _convert_color_errors(path: str | Path) -> Iterator[None]:
    """Report a color space that FFmpeg cannot convert to RGB, such as ICtCp, as `InputError`."""
    try:
        yield
    except OSError:
        message = f'{path}: the color space is not supported; convert the video to BT.709'
        raise InputError(message) from None


def _convert_to_bgr(frame: av.VideoFrame, width: int, reformatter: VideoReformatter) -> np.ndarray:
    """Return `frame` as a BGR array of `width`. HDR and BT.2020 colors are converted to BT.709."""
    from av.video.reformatter import ColorPrimaries, ColorTrc

    is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ, HLG
    options: dict[str, Any] = {}
    if is_hdr or frame.color_primaries == ColorPrimaries.BT2020:
        options = {'dst_color_trc': ColorTrc.BT709, 'dst_color_primaries': ColorPrimaries.BT709}
    return reformatter.reformat(frame, width=width, format='bgr24', **options).to_ndarray()


def _get_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the (2, 2) matrix that maps stored (x, y) to displayed (x, y), up to scale."""
    side_data = frame.side_data.get('DISPLAYMATRIX')
    if side_data is None:
        return np.eye(2)
    # FFmpeg stores a 3x3 fixed-point affine matrix, whose translation is not needed here.
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Transpose and flip `pixels` (H, W, 3) by the display `matrix` (2, 2)."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    x_step, y_step = (-1 if value < 0 else 1 for value in matrix.diagonal())
    return np.ascontiguousarray(pixels[::y_step, ::x_step])
