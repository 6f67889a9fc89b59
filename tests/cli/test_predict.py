import itertools
import json
import tracemalloc

import pytest
from PIL import Image

from irvg_mm.apis import inferencer
from irvg_mm.cli.main import main
from irvg_mm.errors import InputError


@pytest.fixture
def run_predict(capfd, records_path, monkeypatch):
    """Return a function that runs `irvg predict` and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(records_path.parent)

    def run(*arguments):
        capfd.readouterr()
        return main(['predict', *map(str, arguments)]), *capfd.readouterr()

    return run


@pytest.fixture
def mock_model_loader(monkeypatch):
    def raise_on_load(model, weights):
        raise InputError(f'would load {model}')

    monkeypatch.setattr(inferencer, 'load_model', raise_on_load)


def test_predict_defaults_to_starter(run_predict, mock_model_loader):
    assert run_predict('0.png', 'a')[2] == 'irvg: error: would load starter\n'


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        (['missing.png', 'a'], 'no such image'),
        (['records.jsonl', 'a'], 'not an image'),
        (['empty', 'a'], 'contains no images'),
        (['0.png', ' '], 'an expression is empty'),
        (['0.png', 'a', '--threshold', '50'], 'from 0 to 1'),
        (['0.png', 'a', '--threshold', 'nan'], 'from 0 to 1'),
        (['0.png', 'a', '--batch-size', '0'], 'at least 1'),
        (['0.png', 'a', '--heatmaps'], '--out-dir'),
        (['0.png', 'a', '--out-dir', '1.png'], 'path is a file'),
        (['0.png', 'a', '--output', 'empty'], 'path is a directory'),
        (['--input', '0.png'], '0.png:1: '),
        (['0.png', '1.png'], 'at least one expression'),
        (['0.png', 'missing.png', 'a'], 'missing.png: no such image'),
        (['0.png', '!!'], 'no letter or digit'),
        (['0.png', 'the caf\udce9 sign'], '"text" contains the invalid character U+DCE9'),
        (['0.png', 'a', '--output', 'x.tsv'], 'not a spreadsheet'),
        (['--input', 'records.jsonl', '--output', 'x.XLSX'], 'not a spreadsheet'),
        (['0.png', 'a', '--model', 'a.pth', 'b.pth'], '--model takes one'),
        (['--model', 'a.pth', 'b.pth', '0.png', 'a'], '--model takes one'),
        (['0.png', '--model', 'a.pth', '--model', 'b.pth', 'a'], '--model takes one'),
        (['--model', 'a.pth', 'b.pth', '--input', 'records.jsonl'], '--model takes one'),
        (['a.pth', '0.png', 'a'], 'put --model before it'),
        (['--input', 'records.jsonl', 'more.jsonl'], '--input takes one'),
        (['--input', 'records.jsonl', '--input', 'more.jsonl'], '--input takes one'),
        (['0.png', 'a', '--output', 'a.jsonl', 'records.jsonl'], '--output takes one'),
        (['0.png', 'a', '--import', 'a.py', 'b.py'], '--import takes one'),
    ],
)
def test_predict_rejects_invalid_arguments_before_loading_model(
    run_predict, mock_model_loader, tmp_path, arguments, message
):
    (tmp_path / 'empty').mkdir()
    status, stdout, stderr = run_predict(*arguments)
    assert (status, stdout, len(stderr.splitlines())) == (2, '', 1) and message in stderr


@pytest.mark.parametrize('inputs', [['--input', 'records.jsonl'], ['.', 'a', 'b', 'c']])
def test_predict_shows_progress_and_applies_threshold(run_predict, checkpoint, inputs):
    arguments = [*inputs, '--model', checkpoint, '--json']
    for threshold, present in ((0, True), (1, False)):
        _, stdout, stderr = run_predict(*arguments, '--threshold', threshold)
        assert [json.loads(line)['present'] for line in stdout.splitlines()] == [present] * 12
        assert '12/12' in stderr


def test_model_option_rejects_multiple_values(run_predict, mock_model_loader, tmp_path, capfd):
    for name in ('export1', 'export2'):
        (tmp_path / name).mkdir()
        (tmp_path / name / 'export.json').touch()
    assert '--model takes one' in run_predict('0.png', 'a', '--model', 'export1', 'export2')[2]
    assert main(['app', '--model', 'a.pth', 'b.pth']) == 2
    assert '--model takes one' in capfd.readouterr().err


def test_predict_expands_directories_in_argument_order(run_predict, checkpoint, tmp_path):
    (tmp_path / 'day1/nested').mkdir(parents=True)
    (tmp_path / '2.png').rename(tmp_path / 'day1/a.JPE')
    for name in ('b.HEIC', 'c.heic', 'notes.txt', '.DS_Store'):
        (tmp_path / 'day1' / name).touch()
    arguments = ['1.png', 'a', 'day1', 'b', '0.png', '--model', checkpoint, '--json']
    status, stdout, stderr = run_predict(*arguments)
    pairs = [(line['image'], line['text']) for line in map(json.loads, stdout.splitlines())]
    assert pairs == list(itertools.product(['1.png', 'day1/a.JPE', '0.png'], 'ab'))
    assert status == 0 and stderr.splitlines()[0] == (
        'note: day1: skipped 2 HEIC images (convert to JPEG or PNG), 1 other file (such as '
        "'notes.txt'), 1 subdirectory (pass each separately)"
    )


def test_predict_does_not_overwrite_unrelated_file_with_visualization(
    run_predict, checkpoint, tmp_path
):
    (tmp_path / 'out').mkdir()
    (tmp_path / 'out/0004_0_b.jpg').write_text('user data')
    status, stdout, stderr = run_predict(
        '1.png', 'a', 'b', '0.png', '--model', checkpoint, '--out-dir', 'out'
    )
    assert (status, stdout) == (2, '') and '0004_0_b.jpg' in stderr
    assert [path.read_text() for path in (tmp_path / 'out').iterdir()] == ['user data']


def test_predict_reports_invalid_text_as_error_line(run_predict, checkpoint):
    texts = ['!!', 'a blorp', 'собака']
    status, stdout, _ = run_predict('0.png', *texts, '--model', checkpoint, '--json')
    punctuation, unknown_word, russian = map(json.loads, stdout.splitlines())
    assert status == 2 and 'score' in unknown_word
    assert 'no letter' in punctuation['error'] and 'Cyrillic' in russian['error']
    status, stdout, stderr = run_predict('0.png', 'собака', '--model', checkpoint)
    assert (status, stdout) == (2, '') and 'not trained on' in stderr


def test_heatmaps_widen_visualization_without_changing_lines(run_predict, checkpoint, tmp_path):
    arguments = ['0.png', 'the circle', '--model', checkpoint, '--json', '--out-dir']
    assert run_predict(*arguments, 'baseline') == run_predict(*arguments, 'heatmaps', '--heatmaps')
    baseline, with_heatmaps = (
        Image.open(next((tmp_path / name).iterdir())) for name in ('baseline', 'heatmaps')
    )
    assert with_heatmaps.width // baseline.width == 3


@pytest.mark.parametrize('exception', [KeyboardInterrupt, OSError])
def test_interrupted_predict_keeps_previous_output(
    run_predict, checkpoint, tmp_path, monkeypatch, exception
):
    call_numbers = itertools.count(1)

    def fail_on_fifth_save(image, file, **_):
        file.write(b'partial')
        if next(call_numbers) == 5:
            raise exception

    output_directory = tmp_path / 'out'
    output_directory.mkdir()
    lines_path = output_directory / 'lines.jsonl'
    lines_path.write_text('old')
    monkeypatch.setattr(Image.Image, 'save', fail_on_fifth_save)
    outputs = ['--output', lines_path, '--out-dir', output_directory, '--overwrite']
    assert run_predict('--input', 'records.jsonl', '--model', checkpoint, *outputs)[0] != 0
    prefixes = sorted(path.name[:4] for path in output_directory.iterdir())
    assert prefixes == ['0001', '0002', '0003', '0004', 'line']
    assert lines_path.read_text() == 'old'


def test_predict_memory_does_not_grow_with_error_count(
    run_predict, checkpoint, tmp_path, monkeypatch
):
    loaded_model = inferencer.load_model(checkpoint)
    monkeypatch.setattr(inferencer, 'load_model', lambda *_: loaded_model)
    monkeypatch.setattr('irvg_mm.apis.inference_inputs._CHUNK_SIZE', 20)

    def measure_peak_memory(line_count):
        line = json.dumps({'image': 'none/' * 200 + 'a.png', 'text': 'a'})
        (tmp_path / 'invalid.jsonl').write_text(f'{line}\n' * line_count)
        tracemalloc.start()
        try:
            _, _, stderr = run_predict('--input', 'invalid.jsonl', '--output', 'out')
            assert f'(failed lines: {line_count})' in stderr
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Storing the 900 additional messages would take 900 kB.
    assert measure_peak_memory(100) + 300_000 > measure_peak_memory(1000)
