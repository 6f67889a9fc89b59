import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from irvg_mm.cli import score
from irvg_mm.cli.main import main
from irvg_mm.records import Prediction, Record, write_jsonl, write_records

BOX = (0, 0, 10, 10)
PRESENT_LINE = Prediction('a.jpg', 'a teal kettle', True, 0.9, BOX).to_json()
ABSENT_LINE = Prediction('b.jpg', 'a tuba', False, 0.1, BOX).to_json()
ARGV = ['score', 'r.jsonl', 'p.jsonl']
ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('PYTHONPATH', str(ROOT))
    write_records(
        'r.jsonl', [Record(p['image'], p['text'], (BOX,)) for p in (PRESENT_LINE, ABSENT_LINE)]
    )
    write_jsonl('p.jsonl', [PRESENT_LINE, ABSENT_LINE])


def test_score_prints_json_and_table(capsys):
    assert main([*ARGV, '--json']) == 0
    expected = {'acc': 100, 'r_fad': None, 'r_mix': 50, 't_acc': 50, 'auroc': None}
    expected |= {'grec_precision': 50, 'acc@0.75': 100, 'acc@0.9': 100, 'miou': 100}
    metrics = json.loads(capsys.readouterr().out)
    intervals = metrics.pop('intervals')
    assert metrics == expected
    assert intervals['auroc'] is None and intervals['r_mix'][0] < 10 < 90 < intervals['r_mix'][1]
    assert main(ARGV) == 0
    rows = [row.split()[:2] for row in capsys.readouterr().out.splitlines()]
    assert rows[:3] == [['acc', '100.00'], ['r_fad', 'n/a'], ['r_mix', '50.00']]


@pytest.mark.parametrize(
    ('lines', 'argv', 'message_prefix'),
    [
        ([PRESENT_LINE], ARGV, 'p.jsonl: each record needs one line: 1 missing, first r.jsonl:2'),
        (
            [PRESENT_LINE, ABSENT_LINE, PRESENT_LINE],
            ARGV,
            'p.jsonl: each record needs one line: 1 surplus, first p.jsonl:3',
        ),
        ([], ['score', 'p.jsonl', 'p.jsonl'], 'p.jsonl: there are no records'),
        ([PRESENT_LINE, ABSENT_LINE], [*ARGV, '--threshold', '50'], 'the threshold is 50.0'),
        (
            [PRESENT_LINE, ABSENT_LINE],
            [*ARGV, '--report', 'a.pdf'],
            'a.pdf: the report must be a file name',
        ),
        (
            [PRESENT_LINE, ABSENT_LINE],
            [*ARGV, '--image-root', '.'],
            '--image-root requires --report',
        ),
        ([], ['score', 'no\nfile\x1b', 'p.jsonl'], 'no file\\x1b: cannot read'),
        ([], ['score', 'r.jsonl'], 'the following arguments are required: PREDICTIONS'),
        ([], [*ARGV, '--yaml'], 'unrecognized arguments: --yaml (see irvg score --help)'),
        ([PRESENT_LINE, ABSENT_LINE], [*ARGV, '--by', 'size'], 'no record has the key "size"'),
        ([], ['scores'], 'argument COMMAND: invalid choice'),
        ([], [], 'the following arguments are required: COMMAND'),
    ],
)
def test_score_reports_usage_error_in_one_line(capsys, lines, argv, message_prefix):
    write_jsonl('p.jsonl', lines)
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith(f'irvg: error: {message_prefix}') and err.count('\n') == 1


@pytest.mark.parametrize(
    ('error', 'status', 'message'),
    [
        (KeyboardInterrupt(), 130, ''),
        (PermissionError(13, 'Permission denied', 'x'), 2, 'irvg: error: x: Permission denied\n'),
    ],
)
def test_main_prints_no_traceback_for_interrupt_or_os_error(
    capsys, monkeypatch, error, status, message
):
    def raise_error(args):
        raise error

    monkeypatch.setattr(score, 'run', raise_error)
    assert main(ARGV) == status
    assert capsys.readouterr().err == message


def test_score_normalizes_whitespace_and_unicode():
    write_records('r.jsonl', [Record('a.jpg', ' a\xa0cafe\u0301 ', (BOX,))])
    write_jsonl('p.jsonl', [PRESENT_LINE | {'text': 'a caf\xe9'}])
    assert main(ARGV) == 0


def test_score_applies_threshold(capsys):
    assert main([*ARGV, '--threshold', '0.1', '--json']) == 0
    assert json.loads(capsys.readouterr().out)['r_mix'] == 100


def test_main_exits_quietly_on_broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, '-m', 'irvg_mm', *ARGV]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b'')


def test_help_and_score_avoid_heavy_imports():
    code = (
        'import sys; from irvg_mm.cli.main import main;'
        f'sys.exit(main(["--help"]) or main({ARGV}) or'
        ' sorted({"PIL", "torch", "mmengine"} & set(sys.modules)) or 0)'
    )
    process = subprocess.run([sys.executable, '-c', code], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, '')
    assert 'predict' in process.stdout and 'r_mix' in process.stdout


def test_score_by_key_prints_row_per_value(capsys):
    first = Record('a.jpg', PRESENT_LINE['text'], (BOX,), extra={'set': 'a\nb'})
    write_records('r.jsonl', [first, Record('b.jpg', ABSENT_LINE['text'], (BOX, BOX))])
    argv = [*ARGV, '--by', 'set', '--by', 'targets']
    assert main([*argv, '--json']) == 0
    by = json.loads(capsys.readouterr().out)['by']
    assert {key: {v: m['r_mix'] for v, m in rows.items()} for key, rows in by.items()} == {
        'set': {'a\nb': 100, '(missing)': 0},
        'targets': {'one': 100, 'several': 0},
    }
    assert main(argv) == 0
    overall, by_set, _ = capsys.readouterr().out.split('\n\n')
    assert all(name in overall for name in ('Pr@(F1=1)', 'N-acc', 'T-acc'))
    rows = [row.split()[:2] for row in by_set.splitlines()]
    assert rows == [['set', 'records'], ['a\\nb', '1'], ['(missing)', '1']]
