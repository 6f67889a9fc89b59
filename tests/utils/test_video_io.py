import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc

from irvg_mm.errors import InputError
from irvg_mm.utils.video_io import check_video, read_frames

STREAM_FORMATS = [
    ('a.mpg', 'mpeg1video'),
    ('a.mpg', 'libx264'),
    ('a.ts', 'mpeg2video'),
    ('a.ts', 'libx264'),
    ('a.m2ts', 'libx264'),
]
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
BT2020_LUMA_WEIGHTS = np.array([0.2627, 0.6780, 0.0593])
REFERENCE_WHITE_NITS = 203


def write_noise_video(path, codec, start_seconds=0, container_options=None):
    """Write 30 frames at 25 frames per second, and return the contents of the file."""
    with av.open(str(path), 'w', container_options=container_options) as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        images = np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8)
        for pts, pixels in enumerate(images, 25 * start_seconds):
            frame = av.VideoFrame.from_ndarray(pixels, 'bgr24')
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path.read_bytes()


@pytest.mark.parametrize(('name', 'codec'), STREAM_FORMATS)
def test_read_frames_continues_after_timestamps_restart(tmp_path, name, codec):
    path = tmp_path / name
    path.write_bytes(3 * write_noise_video(path, codec))
    times = [frame.time for frame in read_frames(path, 0)]
    assert times == pytest.approx(np.arange(90) / 25, abs=0.1)
    assert [frame.frame_index for frame in read_frames(path, 1)] == pytest.approx(
        [0, 25, 50, 75], abs=2
    )


@pytest.mark.parametrize('start_times', [(1000, 0), (0, 1000), (30, 0)])
@pytest.mark.parametrize(('name', 'codec'), STREAM_FORMATS)
def test_read_frames_continues_after_timestamp_discontinuity(tmp_path, name, codec, start_times):
    path = tmp_path / name
    path.write_bytes(b''.join(write_noise_video(path, codec, start) for start in start_times))
    times = [frame.time for frame in read_frames(path, 0)]
    assert times == pytest.approx(np.arange(60) / 25, abs=0.1)


def test_read_frames_continues_after_pid_changes(tmp_path):
    path = tmp_path / 'a.ts'
    options = [{'mpegts_start_pid': pid} for pid in ('256', '400')]
    path.write_bytes(b''.join(write_noise_video(path, 'libx264', 0, item) for item in options))
    assert len(list(read_frames(path, 0))) == 60


def test_unsupported_color_space_is_input_error(tmp_path):
    path = tmp_path / 'a.mp4'
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('libx264', 25, options={'colorspace': 'ictcp'})
        stream.codec_context.width, stream.codec_context.height = 64, 48
        container.mux(stream.encode(av.VideoFrame(64, 48)) + stream.encode(None))
    with pytest.raises(InputError, match='color space is not supported'):
        check_video(path, 1)
    with pytest.raises(InputError, match='color space is not supported'):
        list(read_frames(path, 1))


@pytest.mark.parametrize(('name', 'codec'), [*STREAM_FORMATS, ('a.wmv', 'wmv2')])
def test_read_frames_detects_truncation(tmp_path, name, codec):
    path = tmp_path / name
    contents = write_noise_video(path, codec)
    assert len(list(read_frames(path, 0))) == 30
    for percent in (47, 61, 75, 99):
        path.write_bytes(contents[: len(contents) * percent // 100 | 1])
        with pytest.raises(InputError, match='truncated or corrupt after'):
            list(read_frames(path, 0))


def test_read_frames_detects_incomplete_frame_after_whole_packets(tmp_path):
    path = tmp_path / 'a.ts'
    path.write_bytes(write_noise_video(path, 'mpeg2video')[: -2 * 188])
    with pytest.raises(InputError, match='truncated or corrupt after'):
        list(read_frames(path, 0))


def test_read_frames_accepts_recording_that_starts_between_keyframes(tmp_path):
    path = tmp_path / 'a.ts'
    path.write_bytes(write_noise_video(path, 'mpeg2video')[20 * 188 + 7 :])
    assert len(list(read_frames(path, 0))) >= 18


def encode_pq(nits):
    """SMPTE ST 2084."""
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    """ITU-R BT.2100, for a display of 1,000 nits."""
    scene = nits / 1000 * (nits @ BT2020_LUMA_WEIGHTS / 1000) ** (1 / 1.2 - 1)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


@pytest.mark.parametrize(
    ('transfer', 'encode'), [(ColorTrc.SMPTE2084, encode_pq), (ColorTrc.ARIB_STD_B67, encode_hlg)]
)
def test_read_frames_converts_hdr_to_sdr(tmp_path, transfer, encode):
    colors = np.array([[207, 60, 50], [60, 80, 208], [128, 128, 128], [233, 233, 233]])
    with av.open(str(tmp_path / 'a.mkv'), 'w') as container:
        stream = container.add_stream('ffv1', 1)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 16, 16, 'yuv444p10le'
        encoder.color_trc, encoder.color_primaries = transfer, ColorPrimaries.BT2020
        encoder.colorspace = Colorspace.BT2020
        for color in colors:
            signal = encode(REFERENCE_WHITE_NITS * BT709_TO_BT2020 @ (color / 255) ** 2.4)
            pixels = np.full((16, 16, 3), signal * 65535, np.uint16)
            frame = av.VideoFrame.from_ndarray(pixels, 'rgb48le').reformat(
                format='yuv444p10le', dst_colorspace=Colorspace.BT2020
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    actual = [frame.pixels[8, 8, ::-1] for frame in read_frames(tmp_path / 'a.mkv', 0)]
    np.testing.assert_allclose(actual, colors, atol=16)
