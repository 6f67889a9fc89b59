import hashlib
import json

import pytest
import torch
from PIL import Image

from irvg_mm.cli.main import main
from irvg_mm.records import METRICS, score_files
from irvg_mm.visualization import draw_prediction


@pytest.fixture
def run_irvg(capfd):
    def run_command(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run_command


@pytest.fixture
def config_path(make_tiny_config, records_path, tmp_path):
    """A config file for the tiny model on `records_path`."""
    config = make_tiny_config(tmp_path / 'work')
    pipeline = config.test_dataloader.dataset.pipeline
    dataset = dict(type='GroundingDataset', ann_file=str(records_path), pipeline=pipeline)
    config.train_dataloader.dataset = dataset
    config.test_dataloader.dataset = dict(dataset, test_mode=True)
    config.dump(tmp_path / 'config.py')
    return tmp_path / 'config.py'


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        ('{"image": "missing.png", "text": "a", "boxes": []}', 'missing.png: no such image'),
        ('{"image": "config.py", "text": "a", "boxes": []}', 'config.py: '),
        ('{"image": "0.png", "text": " ", "boxes": []}', '"text"'),
        ('{"image": "0.png", "text": "a", "boxes": [[9, 9, 1, 1]]}', 'inverted'),
        ('{"image": "0.png", "text": "a", "box', 'JSON'),
        ('{"image": "0.png", "text": "\\u200b", "boxes": []}', '"text" is empty'),
        ('{"image": "0.png", "text": "a", "boxes": [[0.1, 0.2, 0.5, 0.6]]}', 'fractions'),
        ('{"image": "0.png", "text": "a", "boxes": [[50, 50, 900, 700]]}', 'outside'),
    ],
)
def test_train_reports_invalid_record_in_one_line(
    run_irvg, config_path, records_path, line, message
):
    records_path.write_text(records_path.read_text() + line)
    use_worker = 'config.py' in line  # this error occurs in a worker, which must propagate it
    status, out, err = run_irvg(
        'train', config_path, '--cfg-options', f'train_dataloader.num_workers={use_worker:d}'
    )
    assert (status, out) == (2, '') and 'Traceback' not in err
    assert err.splitlines()[-1].startswith(f'irvg: error: {records_path}:13: ')
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('model.neck.type=Nope', 'Nope is not in the'),
        ('model.neck.stages=2', "IMVF got an unexpected keyword argument 'stages'"),
        ('model.decoder.num_heads=5', 'do not divide into 5 heads'),
        ('val_dataloader=None', 'should be either all None or not None'),
        ('train_dataloader.batch_size=0', 'at least 1'),
        ('train_dataloader.dataset.datasets=[]', 'list the files in ann_file'),
        ('nonsense', 'KEY=VALUE'),
    ],
)
def test_train_reports_config_error_in_one_line(run_irvg, config_path, option, message):
    status, _, err = run_irvg('train', config_path, '--cfg-options', option)
    assert status == 2 and message in err.splitlines()[-1] and 'Traceback' not in err


def test_command_outputs_of_test_predict_and_score_agree(
    run_irvg, config_path, checkpoint, records_path, tmp_path
):
    test_output = tmp_path / 'a.jsonl'
    predict_output = tmp_path / 'b.jsonl'
    visualizations = tmp_path / 'visualizations'
    status, out, _ = run_irvg(
        'test', config_path, checkpoint, '--out', test_output, '--show-dir', visualizations
    )
    assert status == 0 and out.startswith('acc') and len(list(visualizations.iterdir())) == 12
    metrics = json.loads((tmp_path / 'work/metrics.json').read_text())
    assert score_files(records_path, test_output).items() <= metrics.items()

    run_irvg('predict', '--input', records_path, '--output', predict_output, '--model', checkpoint)
    for actual, expected in zip(
        *(path.read_text().splitlines() for path in (test_output, predict_output)), strict=True
    ):
        assert json.loads(actual)['candidate'] == pytest.approx(
            json.loads(expected)['candidate'], abs=1e-2
        )


def test_predict_prints_json_and_draws_at_original_size(run_irvg, checkpoint, tmp_path):
    Image.new('RGB', (700, 500), 'gray').save(tmp_path / 'image.jpg')
    arguments = [tmp_path / 'image.jpg', 'the circle', 'a square', '--model', checkpoint]
    status, out, _ = run_irvg('predict', *arguments, '--json', '--out-dir', tmp_path / 'out')
    assert status == 0
    assert [json.loads(line)['text'] for line in out.splitlines()] == ['the circle', 'a square']
    assert [Image.open(path).width for path in (tmp_path / 'out').iterdir()] == [700, 700]


def test_predict_reports_unreadable_image_in_its_output_lines(
    run_irvg, checkpoint, records_path, tmp_path
):
    (tmp_path / '1.png').write_bytes(b'not an image')
    output = tmp_path / 'predictions.jsonl'
    status, _, err = run_irvg(
        'predict', '--input', records_path, '--output', output, '--model', checkpoint
    )
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert ['error' in line for line in lines] == [False] * 3 + [True] * 3 + [False] * 6
    assert status == 2 and f'{records_path}:4: ' in err.splitlines()[-1]
    assert run_irvg('score', records_path, output)[0] == 2


def test_metrics_file_records_provenance_and_archives_previous_result(
    run_irvg, config_path, checkpoint, tmp_path
):
    def read_metrics(pattern):
        return [json.loads(path.read_text()) for path in (tmp_path / 'work').glob(pattern)]

    earlier_checkpoint = checkpoint.with_name('epoch_1.pth')
    for path in (earlier_checkpoint, checkpoint):
        assert run_irvg('test', config_path, path)[0] == 0
    (first,), (second,) = read_metrics('earlier_metrics/*'), read_metrics('metrics.json')
    assert (first['checkpoint'], second['checkpoint']) == (str(earlier_checkpoint), str(checkpoint))
    assert second['checkpoint_sha256'] == hashlib.sha256(checkpoint.read_bytes()).hexdigest()
    assert first['data'] == second['data']
    assert (first['data']['files'], first['data']['records']) == (['records.jsonl'], 12)

    assert run_irvg('test', config_path, tmp_path / 'missing.pth')[0] == 2
    assert not read_metrics('metrics.json')
    assert sorted(map(str, read_metrics('earlier_metrics/*'))) == sorted(map(str, [first, second]))


def test_predict_reports_truncated_expression(run_irvg, checkpoint, records_path):
    texts = ['the ' * 37 + 'circle', 'the ' * 38 + 'circle']
    _, out, _ = run_irvg('predict', records_path.with_name('0.png'), *texts, '--model', checkpoint)
    assert ['too long' in line for line in out.splitlines()] == [False, True]


def test_evaluation_covers_several_splits_in_one_run(
    run_irvg, config_path, checkpoint, records_path, tmp_path
):
    lines = records_path.read_text().splitlines(keepends=True)
    (tmp_path / 'testA.jsonl').write_text(''.join(lines[:4]))
    (tmp_path / 'testB.jsonl').write_text(''.join(lines[4:]))

    def run_test(*names):
        files = ','.join(str(tmp_path / f'{name}.jsonl') for name in names)
        option = f'test_dataloader.dataset.ann_file=[{files}]'
        out = run_irvg('test', config_path, checkpoint, '--cfg-options', option)[1]
        return out, json.loads((tmp_path / 'work/metrics.json').read_text())

    out, combined = run_test('testA', 'testB')
    assert out.splitlines()[0].split() == ['testA', 'testB', 'all']
    _, separate = run_test('testB')
    assert {key: combined[f'testB/{key}'] for key in METRICS}.items() <= separate.items()


def test_browse_draws_masked_training_expressions(run_irvg, repository_root, tmp_path, monkeypatch):
    draw_calls = []

    def record_draw(image, **kwargs):
        draw_calls.append(kwargs)
        return draw_prediction(image, **kwargs)

    monkeypatch.setattr('irvg_mm.apis.browse.draw_prediction', record_draw)
    options = ['--cfg-options', 'train_dataloader.dataset.num_scenes=4', '--count', 9]
    config_path = repository_root / 'configs/irvg/irvg_tiny_shapes.py'
    assert run_irvg('browse', config_path, *options, '--out-dir', tmp_path)[0] == 0
    assert len(list(tmp_path.glob('*.jpg'))) == 9
    first_notes = {
        (bool(kwargs['gt_boxes']), note[:6]) for kwargs in draw_calls for note in kwargs['notes']
    }
    assert {(True, 'masked'), (False, 'false ')} <= first_notes
    assert (False, 'masked') not in first_notes


def test_amp_and_compile_flags_reach_model(run_irvg, config_path, tmp_path, monkeypatch):
    compile_modes, autocast_dtypes = [], []

    def fake_compile(function, **options):
        def wrapper(*inputs):
            compile_modes.append(options['mode'])
            autocast_dtypes.append(
                torch.is_autocast_enabled('cpu') and torch.get_autocast_dtype('cpu')
            )
            return function(*inputs)

        return wrapper

    monkeypatch.setattr(torch, 'compile', fake_compile)
    overrides = ['train_cfg.max_epochs=1', 'train_dataloader.dataset.indices=2']
    assert run_irvg('train', config_path, '--cuda-graphs', '--cfg-options', *overrides)[0] == 0
    assert compile_modes[:2] == ['reduce-overhead', None] and not any(autocast_dtypes)
    model = tmp_path / 'work/epoch_1.pth'
    for command in (
        ('test', config_path, model),
        ('predict', tmp_path / '0.png', 'a', '--model', model),
    ):
        compile_modes.clear(), autocast_dtypes.clear()
        assert run_irvg(*command, '--amp', '--cuda-graphs')[0] == 0
        assert set(compile_modes) == {'reduce-overhead'}
        assert set(autocast_dtypes) == {torch.bfloat16}


@pytest.fixture
def plural_records_path(records_path):
    plural = {'image': '0.png', 'text': 'both circles', 'boxes': [[2, 2, 9, 9], [12, 2, 19, 9]]}
    false_alarm = plural | {'text': 'both squares', 'boxes': [], 'family': 'plural'}
    records_path.write_text(
        records_path.read_text() + f'{json.dumps(plural)}\n{json.dumps(false_alarm)}\n'
    )
    return records_path


def test_metrics_file_contains_groups_and_excluded_plural_count(
    run_irvg, config_path, checkpoint, plural_records_path
):
    status, out, _ = run_irvg('test', config_path, checkpoint, '--by', 'image')
    metrics = json.loads((config_path.parent / 'work/metrics.json').read_text())
    assert status == 0 and metrics['data']['plurals_left_out'] == 2
    assert [row['records'] for row in metrics['by']['image'].values()] == [3] * 4
    assert out.splitlines()[-1].split()[:2] == ['3.png', '3']
    status, _, err = run_irvg('test', config_path, checkpoint, '--by', 'size')
    assert status == 2 and 'no record has the key "size"' in err


@pytest.mark.parametrize('flag', ['--test', '--config'])
def test_model_card_counts_excluded_plurals(
    run_irvg, config_path, checkpoint, plural_records_path, flag, monkeypatch
):
    messages = []  # An earlier test's MMLogger would write to a stale stream.
    monkeypatch.setattr('irvg_mm.datasets.grounding.log_warning', messages.append)
    source = plural_records_path if flag == '--test' else config_path
    status, *_ = run_irvg('publish', checkpoint, config_path.parent / 'out/m.pth', flag, source)
    card = (config_path.parent / 'out/m.md').read_text()
    assert status == 0 and 'has 2 more records' in card and 'one box at most' in card
    assert '| `records` | 12 |' in card
    assert [message[:16] for message in messages] == ['excluded 2 of 14']
