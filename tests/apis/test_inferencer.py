import io
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from irvg_mm import GroundingInferencer
from irvg_mm.errors import InputError
from irvg_mm.records import Prediction, Record, read_records
from irvg_mm.records.photos import read_photo
from irvg_mm.visualization.drawing import visualize_record


@pytest.fixture(scope='module')
def inferencer(checkpoint):
    return GroundingInferencer(checkpoint)


def stack_boxes_and_scores(result):
    return np.array(
        [[*prediction['candidate'], prediction['score']] for prediction in result['predictions']]
    )


def test_call_gives_same_prediction_for_every_input_type(inferencer, records_path):
    path = records_path.parent / '1.png'
    encoded = path.read_bytes()
    images = [path, read_photo(path), Image.open(path), encoded, bytearray(encoded)]
    result = inferencer(images, 2, texts='the red circle')
    outputs = stack_boxes_and_scores(result)
    np.testing.assert_allclose(outputs, outputs[[0] * 5], atol=1e-3)
    assert len(inferencer(encoded, texts='a')['predictions']) == 1
    assert result['predictions'][0]['image'] == str(path)


def test_call_pairs_texts_with_images(inferencer, records_path):
    def list_pairs(inputs, texts):
        predictions = inferencer(inputs, texts=texts)['predictions']
        return [Path(prediction['image']).stem + prediction['text'] for prediction in predictions]

    directory = records_path.parent
    paths = [directory / '0.png', directory / '1.png']
    assert list_pairs(paths[0], ['a', 'b']) == ['0a', '0b']
    assert list_pairs(paths, ['a', ['b', 'c']]) == ['0a', '1b', '1c']
    assert list_pairs(directory, 'a') == ['0a', '1a', '2a', '3a']
    with pytest.raises(InputError, match='2 images and 3 entries'):
        list_pairs(paths, ['a', 'b', 'c'])
    with pytest.raises(InputError, match='an expression is empty'):
        list_pairs(paths[0], ['a', ' '])


@pytest.mark.parametrize('image', [None, 3, torch.zeros(9, 9, 3), io.BytesIO(b'a\nb'), {'a': 1}])
def test_call_rejects_unsupported_image_type(inferencer, image):
    with pytest.raises(
        InputError, match=f'an image must be a path, .* got {type(image).__name__}$'
    ):
        inferencer(image, texts='a')
    invalid, valid = inferencer([image, Image.new('RGB', (9, 9))], texts='a')['predictions']
    assert 'error' in invalid and 'score' in valid


@pytest.mark.parametrize('texts', [None, 3, b'a', {'a': 1}, [None], np.array(3)])
def test_call_rejects_unsupported_texts_type(inferencer, texts):
    for inputs in ('a.png', ['a.png']):
        with pytest.raises(InputError, match='not a string'):
            inferencer(inputs, texts=texts)


def test_stream_accepts_dicts_and_rejects_other_types(inferencer, records_path):
    path = records_path.with_name('0.png')
    dicts = [{'image': path, 'text': 'a'}, {'image': str(path), 'text': 'b', 'id': 7}]
    assert list(inferencer.stream(dicts)) == inferencer(path, texts=['a', 'b'])['predictions']
    for records, message in [
        (records_path, 'read_records'),
        (str(records_path), 'read_records'),
        (None, 'got NoneType'),
        (dicts[0], 'got dict'),
        ([dicts[0], ('a.png', 'a')], 'record 2: .* got tuple'),
        ([{'image': 'a.png'}], ':1: "text" is missing'),
        ([Record(None, 'a', None)], '"image" is missing'),
    ]:
        with pytest.raises(InputError, match=message):
            list(inferencer.stream(records))


@pytest.mark.parametrize(
    ('text', 'message'), [('🐕', 'no letter'), ('狗', 'Han script'), ('a \ud83d', 'U+D83D')]
)
def test_invalid_text_does_not_affect_other_lines(inferencer, records_path, text, message):
    path = records_path.with_name('0.png')
    invalid, valid = inferencer(path, texts=[text, 'a'])['predictions']
    assert message in invalid['error'] and [valid] == inferencer(path, texts='a')['predictions']
    assert list(inferencer.stream([Record(str(path), text, None)])) == [invalid]
    with pytest.raises(InputError) as error_info:
        inferencer(path, texts=text)
    assert str(error_info.value) == invalid['error']


def test_error_line_names_record_location_once(inferencer, records_path):
    records = [
        Record('missing.png', 'a', None, source=str(records_path), line=1),
        Record('0.png', 'a', None, width=3, height=3, source=str(records_path), line=2),
    ]
    for record, prediction in zip(records, inferencer.stream(records), strict=True):
        assert prediction['error'].startswith(f'{record.location}: ')
        assert prediction['error'].count(str(records_path)) == 1


def test_call_logs_skipped_directory_entries(inferencer, records_path, caplog):
    assert len(inferencer([records_path.parent] * 2, texts='a')['predictions']) == 8
    assert "skipped 1 other file (such as 'records.jsonl')" in caplog.text


@pytest.mark.parametrize('name', ['0002_0_b.jpg', 'predictions.jsonl'])
def test_call_replaces_unrelated_file_only_with_overwrite(inferencer, records_path, tmp_path, name):
    path, output_directory = records_path.with_name('0.png'), tmp_path / 'out'
    options = dict(texts=['a', 'b'], out_dir=output_directory, no_save_pred=False)
    output_directory.mkdir()
    (output_directory / name).write_text('user data')
    with pytest.raises(InputError, match='the file exists'):
        inferencer(path, **options)
    assert [file.read_text() for file in output_directory.iterdir()] == ['user data']
    assert inferencer(path, **options, overwrite=True) == inferencer(path, **options)
    assert (output_directory / name).read_bytes() != b'user data'


def test_visualization_never_replaces_input_image(inferencer, records_path, tmp_path):
    paths = [records_path.with_name('0.png'), tmp_path / '0001_0_a.jpg']
    Image.new('RGB', (9, 9)).save(paths[1])
    options = dict(out_dir=tmp_path, overwrite=True)
    with pytest.raises(InputError, match='would overwrite an input'):
        inferencer(paths, texts='a', **options)
    with pytest.raises(InputError, match='would overwrite an input'):
        next(inferencer.stream([{'image': path, 'text': 'a'} for path in paths], **options))


def test_cuda_graphs_run_on_one_dedicated_thread(inferencer, checkpoint, monkeypatch):
    model_threads = []

    def mock_compile(function, **_):
        def run_and_record_thread(*inputs):
            model_threads.append(threading.get_ident())
            assert torch.is_inference_mode_enabled()
            return function(*inputs)

        return run_and_record_thread

    def predict_concurrently(image):
        barrier.wait()
        return compiled(image, texts='a'), threading.get_ident()

    monkeypatch.setattr(torch, 'compile', mock_compile)
    compiled = GroundingInferencer(checkpoint, compile={'mode': 'reduce-overhead'})
    images = [Image.new('L', (9, 9), gray_level) for gray_level in (0, 99, 200)]
    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        results, caller_threads = zip(*pool.map(predict_concurrently, images), strict=True)
    assert len(set(model_threads)) == 1 and model_threads[0] not in caller_threads
    for image, result in zip(images, results, strict=True):
        expected = stack_boxes_and_scores(inferencer(image, texts='a'))
        np.testing.assert_allclose(stack_boxes_and_scores(result), expected, atol=1e-3)


def test_config_with_weights_matches_checkpoint(inferencer, checkpoint, repository_root):
    config_path = repository_root / 'configs/irvg/irvg_tiny_shapes.py'
    image = np.full((50, 70, 3), 99, np.uint8)
    actual = GroundingInferencer(config_path, checkpoint)(image, texts='the square')
    assert actual == inferencer(image, texts='the square')


def test_stream_keeps_order_and_encodes_each_image_once(checkpoint, records_path):
    inferencer = GroundingInferencer(checkpoint, cached_photos=0)
    # Sorting by the end of the text interleaves the images.
    records = sorted(read_records(records_path), key=lambda record: record.text[-6:])
    calls = []
    with inferencer.model.towers['image'].register_forward_hook(lambda *_: calls.append(1)):
        predictions = list(inferencer.stream(records))
    assert [(prediction['image'], prediction['text']) for prediction in predictions] == [
        (record.image, record.text) for record in records
    ]
    assert len(calls) == 4


def test_stream_yields_before_chunk_is_finished(inferencer, records_path):
    predictions = inferencer.stream(read_records(records_path))
    next(predictions)
    records_path.with_name('3.png').unlink()
    assert ['error' in prediction for prediction in predictions] == [False] * 8 + [True] * 3


def test_call_normalizes_orientation_and_color_mode(inferencer, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 90, 3), dtype=np.uint8)
    color, gray = Image.fromarray(pixels), Image.fromarray(pixels[..., 0])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise to display
    transparent, composited = color.convert('RGBA'), color.copy()
    transparent.paste((0, 0, 0, 0), (0, 0, 45, 60))
    composited.paste('white', (0, 0, 45, 60))
    cases = {
        'rotated.png': (color.transpose(Image.Transpose.ROTATE_90), color, {'exif': exif}),
        'gray.png': (gray, gray.convert('RGB'), {}),
        'cmyk.tif': (color.convert('CMYK'), color, {}),
        'transparent.png': (transparent, composited, {}),
        '16bit.png': (Image.fromarray(pixels[..., 0] * np.uint16(257)), gray.convert('RGB'), {}),
    }
    scores = set()
    for name, (image, rgb_reference, save_options) in cases.items():
        image.save(tmp_path / name, **save_options)
        with Image.open(tmp_path / name) as opened:
            result = inferencer([rgb_reference, tmp_path / name, opened], texts='the circle')
        outputs = stack_boxes_and_scores(result)
        np.testing.assert_array_equal(outputs, outputs[[0, 0, 0]], err_msg=name)
        scores.add(outputs[0, -1])
    assert len(scores) == 3, 'the three reference images must get distinct scores'


def test_threshold_applies_to_one_call_only(inferencer, records_path):
    def predict(**options):
        path = records_path.with_name('0.png')
        return inferencer(path, texts='the circle', **options)['predictions'][0]

    default_prediction = predict()
    assert default_prediction['present'] == (
        default_prediction['score'] >= inferencer.model.presence_threshold
    )
    assert predict(pred_score_thr=default_prediction['score'])['boxes'] == [
        default_prediction['candidate']
    ]
    assert predict() == default_prediction
    assert predict(pred_score_thr=default_prediction['score'] + 1e-6)['boxes'] == []
    assert predict() == default_prediction


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'pred_score_thr': -0.1}, 'from 0 to 1'),
        ({'pred_score_thr': '0.5'}, 'from 0 to 1'),
        ({'heatmaps': True}, 'out_dir= or return_vis='),
        ({'no_save_pred': False}, 'requires out_dir='),
        ({'show': True}, 'show= is not supported'),
        ({'tokens_positive': -1}, 'tokens_positive= is not supported'),
        ({'treshold': 0.5}, "unexpected keyword argument 'treshold'"),
    ],
)
def test_call_rejects_invalid_keyword(inferencer, options, message):
    with pytest.raises((InputError, TypeError), match=message):
        inferencer('never_opened.png', texts='a', **options)


def test_call_accepts_det_inferencer_keywords(checkpoint, tmp_path, capsys):
    inferencer = GroundingInferencer(weights=checkpoint, scope='mmdet', show_progress=False)
    red_image = np.full((400, 400, 3), (0, 0, 255), np.uint8)
    options = dict(
        out_dir=tmp_path / 'out', no_save_vis=True, no_save_pred=False, print_result=True
    )
    options |= dict(return_vis=True, draw_pred=False, show=False)
    capsys.readouterr()
    result = inferencer([red_image, 'missing.png'], texts='a', **options)
    visualization, missing = result['visualization']
    assert missing is None and (visualization[:400] == (255, 0, 0)).all()
    (saved_path,) = (tmp_path / 'out').glob('[!.]*')
    for text in (saved_path.read_text(), capsys.readouterr().out):
        assert list(map(json.loads, text.splitlines())) == result['predictions']


def test_visualization_adds_heatmap_panels_and_truncation_caption():
    image, record = np.zeros((200, 400, 3), np.uint8), Record('a.png', 'a', None)
    prediction = Prediction('a.png', 'a', False, 0.1, (0, 0, 9, 9))
    baseline = np.array(visualize_record(image, record, prediction))
    maps = dict(fusion_map=np.array([[1.0, 0, 0, 0]]), centerpoint=np.array([[0, 0, 0, 0.5]]))
    with_heatmaps = np.array(visualize_record(image, record, prediction, **maps))
    assert (with_heatmaps[:, :400] == baseline).all()
    # The panels are the image, the fusion map (peak on the left) and the centerpoint map (right).
    brightness = with_heatmaps[100].sum(axis=1)
    assert brightness[450] > brightness[760] and brightness[860] < brightness[-40]
    truncated = visualize_record(image, record, replace(prediction, extra={'truncated': True}))
    assert truncated.height > len(baseline)


class MkdirOnUnpickle:
    def __init__(self, directory):
        self.directory = str(directory)

    def __reduce__(self):
        return os.mkdir, (self.directory,)


@pytest.mark.parametrize(
    ('modify_spec', 'message'),
    [
        (
            lambda spec, marker: spec.update(extra=MkdirOnUnpickle(marker)),
            'mkdir, which is not plain data',
        ),
        (
            lambda spec, marker: spec['pipeline'].append(dict(type='os.mkdir', path=str(marker))),
            "'os.mkdir', which is not registered",
        ),
        (
            lambda spec, _: spec['model'].update(
                neck=dict(type='KnowledgeDistillationSingleStageDetector', teacher_config='x.py')
            ),
            'could run code',
        ),
        (lambda spec, _: spec.update(format_version=99), 'format version 99'),
    ],
)
def test_untrusted_checkpoint_cannot_run_code(checkpoint, tmp_path, modify_spec, message):
    contents = torch.load(checkpoint)
    modify_spec(contents['meta']['spec'], tmp_path / 'marker')
    torch.save(contents, tmp_path / 'untrusted.pth')
    with pytest.raises(InputError, match=message):
        GroundingInferencer(tmp_path / 'untrusted.pth')
    assert not (tmp_path / 'marker').exists()


def test_channel_order_applies_to_arrays(inferencer, records_path):
    path = records_path.parent / '1.png'
    rgb_array = np.array(Image.open(path))
    outputs = stack_boxes_and_scores(inferencer([path, rgb_array], texts='a', channel_order='rgb'))
    np.testing.assert_array_equal(outputs[0], outputs[1])
    assert (stack_boxes_and_scores(inferencer(rgb_array, texts='a')) != outputs[0]).any()
    with pytest.raises(InputError, match="'bgr' or 'rgb'"):
        inferencer(path, texts='a', channel_order='hsv')


def test_data_samples_match_prediction_lines(inferencer, records_path):
    paths = [records_path.parent / '1.png', 'missing.png']
    prediction = inferencer(paths, texts='a', pred_score_thr=0)['predictions'][0]
    result = inferencer(paths, texts='a', pred_score_thr=0, return_datasamples=True)
    sample, error_sample = result['predictions']
    np.testing.assert_allclose(sample.pred_instances.bboxes, prediction['boxes'], atol=1e-4)
    np.testing.assert_allclose(sample.pred_instances.scores, prediction['scores'], atol=1e-6)
    assert sample.ori_shape == read_photo(paths[0]).shape[:2]
    assert 'missing.png' in error_sample.error and 'pred_instances' not in error_sample
