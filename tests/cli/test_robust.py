import json
import subprocess
import sys
from pathlib import Path

import pytest

from irvg_mm.cli.main import main
from irvg_mm.records import Record, photo_path, read_records, write_records

TEXTS = ['a man in a red coat', 'a white dog on the left', 'a small green bus']


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [Record(f'{n}.jpg', text, ((0, 0, 5, 5),)) for n, text in enumerate(TEXTS)]
    write_records('r.jsonl', [*records, Record('0.jpg', 'a gong', ())])
    for name, image in (('labels.json', '0.jpg'), ('other.json', '9.jpg')):
        instances = {
            'images': [{'id': 0, 'file_name': image}],
            'categories': [{'id': 1, 'name': 'dog'}, {'id': 2, 'name': 'bus'}],
            'annotations': [{'image_id': 0, 'category_id': 1, 'bbox': [0, 0, 1, 1]}],
        }
        Path(name).write_text(json.dumps(instances))


def run_robust(options):
    assert main(['robust', 'r.jsonl', '--output', 'out/o.jsonl', *options.split()]) == 0
    return list(read_records('out/o.jsonl'))


@pytest.mark.parametrize('mode', ['swap', 'edit'])
def test_robust_appends_false_alarm_for_each_target(mode):
    records = run_robust(f'--mode {mode}')
    assert records[:4] == list(read_records('r.jsonl'))
    false_alarms = records[4:]
    assert [(r.image, r.extra['source_text']) for r in false_alarms] == [
        (r.image, r.text) for r in records[:3]
    ]
    assert all(r.boxes == () and r.kind and r.text != r.extra['source_text'] for r in false_alarms)
    assert run_robust(f'--mode {mode} --made-only') == false_alarms
    assert any(
        run_robust(f'--mode {mode} --made-only --seed {n}') != false_alarms for n in range(1, 6)
    )


def test_robust_instances_exclude_present_category(capsys):
    for seed in range(8):
        assert run_robust(f'--mode swap --instances labels.json --seed {seed}')[4].text == TEXTS[2]
    assert 'labels for 1 of 3 images' in capsys.readouterr().out


def test_robust_rebases_image_paths():
    Path('1.jpg').touch()
    records = run_robust('--mode swap')
    assert {photo_path(r).resolve() for r in records} == {Path.cwd() / f'{n}.jpg' for n in range(3)}


def test_robust_unchanged_review_reproduces_output():
    assert run_robust('--mode edit --export-review s.csv') == run_robust('--reviewed s.csv')


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ('--mode swap', 'specify --output'),
        ('--output o', 'specify --mode'),
        ('--mode swap --output o --instances other.json', 'lists none of the images'),
        ('--mode edit --output o --export-review r.jsonl/s.csv', 'cannot write'),
        ('--benchmark refcocog-f --mode swap --output o', 'are edits'),
        ('--benchmark refcocog-f --output o', 'r.jsonl:4: the record has 0 boxes'),
    ],
)
def test_robust_invalid_arguments_change_no_file(options, message, capsys):
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(['robust', 'r.jsonl', *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


def test_robust_fails_without_any_false_alarm(capsys):
    write_records('r.jsonl', [Record(f'{n}.jpg', 'a gong', ((0, 0, 5, 5),)) for n in range(3)])
    assert main(['robust', 'r.jsonl', '--mode', 'swap', '--output', 'o']) == 2
    assert 'no false alarm could be generated' in capsys.readouterr().err


def test_data_commands_import_no_torch(repository_root, monkeypatch):
    monkeypatch.setenv('PYTHONPATH', str(repository_root))
    code = """if True:
        import sys
        from irvg_mm.cli.main import main
        assert main('robust r.jsonl --mode edit --output o --export-review s.csv'.split()) == 0
        assert main('check o --no-photos'.split()) == 0
        assert main('split o --output-dir parts'.split()) == 0
        sys.exit('torch' in sys.modules)
    """
    assert subprocess.run([sys.executable, '-c', code], capture_output=True).returncode == 0


def test_robust_rejects_csv_output_name(capsys):
    options = '--mode edit --output o.csv --export-review review.csv'
    assert main(['robust', 'r.jsonl', *options.split()]) == 2
    assert 'name the file .jsonl' in capsys.readouterr().err
    assert not list(Path().glob('*.csv'))


def test_robust_reports_skipped_box_generated_records(capsys):
    extra = {'family': 'name', 'category': 'gong'}
    records = list(read_records('r.jsonl'))[:3]
    generated = [Record(f'{n}.jpg', 'a gong', (), extra=extra) for n in range(3)]
    write_records('r.jsonl', [*records, generated[0]])
    assert [record.image for record in run_robust('--mode swap --made-only')] == ['1.jpg', '2.jpg']
    assert 'Skipped 1 targets' in capsys.readouterr().out
    write_records('r.jsonl', records + generated)
    assert main(['robust', 'r.jsonl', '--mode', 'edit', '--output', 'o']) == 2
    assert 'only the boxes can prove a text false' in capsys.readouterr().err


def test_robust_copies_input_if_every_edit_may_be_true(capsys):
    texts = ['puppet with its mouth open', 'Puppet with its mouth closed.']
    records = [Record('0.jpg', text, ((n, 0, 5, 5),)) for n, text in enumerate(texts)]
    write_records('r.jsonl', records)
    assert run_robust('--mode edit') == records
    assert 'every edit may be true of its image' in capsys.readouterr().out
    assert main(['robust', 'r.jsonl', '--mode', 'edit', '--made-only', '--output', 'o']) == 2
