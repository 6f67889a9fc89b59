import csv
import json
from pathlib import Path

import pytest

from irvg_mm.cli.main import main
from irvg_mm.records import Record, write_jsonl, write_records

BOX = (0, 0, 10, 10)
SPECIAL_NAME = '=a_1|b&c%'
ARGV = ['compare', 'r.jsonl', 'old.jsonl', f'{SPECIAL_NAME}.jsonl', '--by', 'half']


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """The second run fixes 16 records of the first half, and breaks one of the second."""
    monkeypatch.chdir(tmp_path)
    records = [Record(f'{n}.jpg', 'it', (BOX,), extra={'half': n // 20}) for n in range(40)]
    write_records('r.jsonl', records)
    for name, correct_ids in (('old', range(16, 40)), (SPECIAL_NAME, range(39))):
        lines = [
            {'image': f'{n}.jpg', 'text': 'it', 'boxes': [BOX] * (n in correct_ids)}
            for n in range(40)
        ]
        write_jsonl(f'{name}.jsonl', reversed(lines))


def test_compare_reports_significant_differences(capsys):
    assert main(ARGV) == 0
    title, _, acc, *_, first, second = capsys.readouterr().out.splitlines()
    assert title == f'{SPECIAL_NAME} against old, on 40 records: 16 fixed, 1 broken'
    assert acc.split()[:4] == ['acc', '60.00', '97.50', '+37.50']
    assert acc.endswith('better, more than noise')
    assert first.split()[:4] == ['0', '20', '16', '0'] and 'more than noise' in first
    assert second.split()[:4] == ['1', '20', '0', '1'] and second.endswith('within noise')


def test_compare_json_includes_repeated_run(capsys):
    assert main([*ARGV, 'old.jsonl', '--json']) == 0
    result = json.loads(capsys.readouterr().out)
    better, same = (contrast['differences']['r_mix'] for contrast in result['contrasts'].values())
    assert better['more_than_noise'] and 15 < better['interval'][0] < better['difference'] == 37.5
    assert same == {'difference': 0, 'interval': [0, 0], 'more_than_noise': False}
    assert result['by']['half']['1']['records'] == 20


def test_compare_escapes_run_names_in_each_format():
    for name in ('t.md', 't.csv', 't.tex'):
        assert main([*ARGV, '--output', name]) == 0
    assert r'| old | =a_1\|b\&c% |' in Path('t.md').read_text()
    assert r'& old & =a\_1\textbar{}b\&c\% &' in Path('t.tex').read_text()
    assert Path('t.csv').read_text().startswith('\ufeffgroup,')
    rows = list(csv.DictReader(Path('t.csv').read_text('utf-8-sig').splitlines()))
    row = next(r for r in rows if (r['group'], r['metric']) == ('half: 1', 'r_mix'))
    assert (row[f"'{SPECIAL_NAME}"], row['difference'], row['broken']) == ('95.00', '-5.00', '1')


@pytest.mark.parametrize(
    ('argv', 'expected_message'),
    [(ARGV[:3], 'two predictions files'), ([*ARGV, '--output', 't.pdf'], '.md, .csv or .tex')],
)
def test_compare_reports_usage_error(capsys, argv, expected_message):
    assert main(argv) == 2
    assert expected_message in capsys.readouterr().err
