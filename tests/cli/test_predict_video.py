import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from irvg_mm import GroundingInferencer
from irvg_mm.cli.main import main
from irvg_mm.converters.csv import write_prediction_csv
from irvg_mm.utils.video_io import read_frames
from irvg_mm.visualization.text import format_video_summary

FRAMES = np.random.default_rng(0).integers(0, 256, (20, 48, 65, 3), np.uint8)
TEXTS = ['the red circle', 'the small blue square on the left']


def write_video(path, timestamps_ms=range(0, 2000, 100), display_rotation=None, **options):
    """Encode `FRAMES` losslessly. `display_rotation` is (degrees, horizontal flip)."""
    with av.open(str(path), 'w', options=options) as container:
        stream = container.add_stream('libx264rgb', 10, options={'qp': '0', 'preset': 'ultrafast'})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 65, 48, 'bgr24'
        encoder.time_base = Fraction(1, 1000)
        if display_rotation:
            stream.set_display_rotation(*display_rotation)
        for pixels, timestamp in zip(FRAMES, timestamps_ms, strict=False):
            frame = av.VideoFrame.from_ndarray(pixels, 'bgr24')
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.fixture(scope='module')
def inferencer(checkpoint):
    inferencer = GroundingInferencer(checkpoint)
    inferencer.model.trained_on_absent.fill_(1)
    return inferencer


@pytest.fixture
def run_predict(capfd, tmp_path, monkeypatch, inferencer):
    """Return a function that runs `irvg predict` and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('irvg_mm.cli.predict.load_inferencer', lambda _: inferencer)
    write_video('my video.mp4', movflags='faststart')
    return lambda *arguments: (main(['predict', *arguments]), *capfd.readouterr())


def list_boxes_and_scores(lines):
    return [[*line['candidate'], line['score']] for line in lines]


@pytest.mark.parametrize('batch_size', [1, 3])
def test_stream_clip_matches_image_predictions_and_encodes_texts_once(
    inferencer, tmp_path, batch_size
):
    path, text_counts = write_video(tmp_path / 'a.mkv'), []
    tower = inferencer.model.towers['text']
    with tower.register_forward_pre_hook(lambda _, inputs: text_counts.append(len(inputs[0]))):
        lines = list(inferencer.stream_clip(path, batch_size, texts=TEXTS, every=0.5))
    assert sum(text_counts) == 2
    frames = [(line['frame'], line['time']) for line in lines[::2]]
    assert frames == [(0, 0), (5, 0.5), (10, 1), (15, 1.5)]
    expected = list_boxes_and_scores(
        inferencer(list(FRAMES[::5]), texts=[TEXTS] * 4)['predictions']
    )
    np.testing.assert_allclose(list_boxes_and_scores(lines), expected, atol=1e-4)
    assert len({line['score'] for line in lines}) == 8


def test_stream_clip_writes_no_video_if_closed_early(inferencer, tmp_path):
    path = write_video(tmp_path / 'a.mkv')
    lines = inferencer.stream_clip(path, texts='a', out_dir=tmp_path / 'out')
    next(lines)
    lines.close()
    assert not list((tmp_path / 'out').iterdir())


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv', 'a.ts'])
def test_read_frames_samples_by_timestamp(tmp_path, name):
    path = write_video(tmp_path / name, [0, 100, 200, 600, 700, 2200, 2400, 2500])
    frames = [(frame.frame_index, frame.time) for frame in read_frames(path, 0.5)]
    assert frames == [(0, 0), (3, 0.6), (5, 2.2), (7, 2.5)]
    assert len(list(read_frames(path, 0))) == 8


@pytest.mark.parametrize(('degrees', 'flip'), [(90, False), (180, False), (-90, False), (0, True)])
def test_read_frames_applies_display_matrix(tmp_path, degrees, flip):
    path = write_video(tmp_path / 'a.mov', [0, 100], (degrees, flip))
    expected = np.rot90(FRAMES[1], degrees // 90)[:, :: -1 if flip else 1]
    np.testing.assert_array_equal(list(read_frames(path, 0))[1].pixels, expected)


def test_read_frames_resizes_anamorphic_video(tmp_path):
    with av.open(str(tmp_path / 'dvd.mp4'), 'w') as container:
        stream = container.add_stream('libx264', 10)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        container.mux(stream.encode(av.VideoFrame(64, 48)) + stream.encode(None))
    assert next(read_frames(tmp_path / 'dvd.mp4', 1)).pixels.shape == (48, 96, 3)


@pytest.mark.parametrize('name', ['my video.mp4', 'a.mkv'])
def test_predict_keeps_decodable_frames_of_truncated_video(run_predict, name):
    write_video('a.mkv')
    contents = Path(name).read_bytes()
    Path(name).write_bytes(contents[: len(contents) * 47 // 100])
    status, stdout, stderr = run_predict(name, 'a', '--every', '0.5', '--json', '--out-dir', 'out')
    assert [json.loads(line).get('frame') for line in stdout.splitlines()] == [0, 5, None]
    assert status == 2 and 'truncated or corrupt after 0.80 s' in stderr
    assert len(list(read_frames(next(Path('out').glob('*.mp4')), 0))) == 2


def test_predict_replaces_only_unmodified_video_outputs(run_predict):
    arguments = 'my video.mp4', 'a', '--threshold', '0', '--every', '0.5', '--out-dir', 'out'
    summary = '"a": present from 0.00 to 1.50 s  (in 4 of 4 sampled frames)\n'
    assert run_predict(*arguments)[:2] == (0, summary)
    for name in ('a.csv', 'a.jsonl') * 2:
        assert run_predict(*arguments, '--output', name)[0] == 0
    assert Path('a.csv').read_text('utf-8-sig').startswith('image,frame,time,text,answer,')
    annotated_frames = list(read_frames('out/my video_boxes.mp4', 0))
    assert [frame.time for frame in annotated_frames] == [0, 0.5, 1, 1.5]
    assert annotated_frames[0].pixels.shape == (48, 66, 3)
    Path('out/my video_boxes.mp4').write_text('user data')
    assert '--overwrite' in run_predict(*arguments)[2]


def test_annotated_video_keeps_duration_and_survives_name_collision(run_predict):
    arguments = TEXTS[0], '--out-dir', 'out'
    assert [run_predict('my video.mp4', *arguments)[0] for _ in range(2)] == [0, 0]
    with av.open('out/my video_boxes.mp4') as container:
        assert container.duration == 2 * av.time_base
    write_video('my video.mkv')
    status, _, stderr = run_predict('my video.mkv', *arguments)
    assert status == 2 and 'my video_boxes.mp4: the file exists' in stderr


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['playlist.mp4', 'a'], 'not a video file'),
        (['empty.mp4', 'a'], 'not a video file'),
        (['my video.mp4', 'a', '--every', '-1'], 'number of seconds'),
        (['my video.mp4', 'a', '--every', 'nan'], 'number of seconds'),
        (['my video.mp4', 'playlist.mp4', 'a'], 'one video at a time'),
        (['./', 'a', '--every', '1'], '--every applies only to a video'),
    ],
)
def test_predict_rejects_invalid_video_arguments(run_predict, arguments, message):
    write_video('b.mkv')
    Path('playlist.mp4').write_text('ffconcat version 1.0\nfile b.mkv\n')
    Path('empty.mp4').touch()
    status, _, stderr = run_predict(*arguments)
    assert status == 2 and message in stderr


def test_predict_rejects_video_that_is_too_wide_to_encode(run_predict):
    with av.open('wide.mkv', 'w') as container:
        stream = container.add_stream('ffv1', 10)
        stream.codec_context.width, stream.codec_context.height = 20_000, 20
        container.mux(stream.encode(av.VideoFrame(20_000, 20)) + stream.encode(None))
    status, stdout, stderr = run_predict('wide.mkv', 'a', '--out-dir', 'out')
    assert (status, stdout, stderr.count('\n')) == (2, '', 1)
    assert '20000x20 pixels; the limit is 16,384' in stderr
    assert not Path('out').exists()


def test_video_summary_splits_intervals_at_absent_frames():
    presence = [False, True, True, False, True]
    lines = [{'text': 'a', 'time': i / 2, 'present': value} for i, value in enumerate(presence)]
    expected = '"a": present from 0.50 to 1.00 s, at 2.00 s  (in 3 of 5 sampled frames)'
    assert format_video_summary(lines) == [expected]


def test_prediction_csv_has_one_row_per_box_and_escapes_formulas(tmp_path):
    boxes = [[1, 2, 3, 4], [5, 6, 7, 8]]
    present = {'present': True, 'score': 0.9, 'boxes': boxes, 'scores': [0.9, 0.8]}
    absent = {'present': False, 'score': 0.1, 'boxes': [], 'scores': [], 'unmatched': ['red']}
    lines = ({'image': 'a', 'text': '=1+1'} | line for line in (present, absent, {'error': '@bad'}))
    assert write_prediction_csv(tmp_path / 'a.csv', lines, is_video=False) == 4
    rows = csv.reader((tmp_path / 'a.csv').read_text('utf-8-sig').splitlines()[1:])
    assert ['|'.join(row) for row in rows] == [
        "a|'=1+1|present|0.9|1|2|3|4|||",
        "a|'=1+1|present|0.8|5|6|7|8|||",
        "a|'=1+1|absent|0.1|||||red||",
        "a|'=1+1|failed||||||||'@bad",
    ]
