from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.errors import InputError
from irvg_mm.records import (
    Prediction,
    Record,
    io,
    make_error_line,
    photo_path,
    read_predictions,
    read_records,
    scan_records,
    write_jsonl,
    write_records,
)
from irvg_mm.records.io import make_predictions_output, write_predictions

LINE = b'{"image": "a.jpg", "text": "a teal kettle", "boxes": []}'
RECORD = Record('a.jpg', 'a teal kettle', ())
PREDICTION = Prediction('a.jpg', 'a teal kettle', True, 0.9, (1, 2, 3, 4), {'id': 7})


def test_read_records_keeps_line_numbers_with_bom_crlf_and_blank_lines(tmp_path):
    path = tmp_path / 'r.jsonl'
    path.write_bytes(b'\xef\xbb\xbf' + LINE + b'\r\n \r\n' + LINE)
    records = list(read_records(path))
    assert records == [RECORD, RECORD]
    assert [record.location for record in records] == [f'{path}:1', f'{path}:3']


@pytest.mark.parametrize(
    ('line', 'expected_message'),
    [
        (LINE[:-1], 'invalid JSON at column 56'),
        (LINE.replace(b'teal', b'caf\xe9'), 'not UTF-8'),
        (b'[' + LINE + b']', 'JSON array'),
        (LINE + b'\r' + LINE, 'not in CR alone'),
        (b'{', 'spans several lines'),
        (b'null', 'expected a JSON object'),
        (b'{"a":' * 100_000, 'invalid JSON'),
        (b'{"a": ' + b'1' * 5000 + b'}', 'too many digits'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_invalid_line_stops_read_records_but_not_scan_records(tmp_path, line, expected_message):
    path = tmp_path / 'r.jsonl'
    path.write_bytes(b'\n'.join([LINE, line, LINE]))
    records = read_records(path)
    assert next(records) == RECORD
    with pytest.raises(InputError, match=rf'r\.jsonl:2: .*{expected_message}'):
        next(records)
    assert [type(item) for item in scan_records(path)] == [Record, InputError, Record]


def test_read_records_reports_missing_file_and_oversized_line(tmp_path, monkeypatch):
    monkeypatch.setattr(io, 'MAX_LINE_BYTES', 2**20)
    path = tmp_path / 'r.jsonl'
    with pytest.raises(InputError, match=r'r\.jsonl: cannot read: No such file'):
        list(read_records(path))
    path.write_bytes(LINE + b'\n' + b' ' * 2**20 + LINE)
    with pytest.raises(InputError, match=r'r\.jsonl:2: the line is over 1 MiB'):
        list(read_records(path))


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(text=st.text(max_size=20), x=st.floats(-1e4, 1e4), size=st.floats(0.01, 1e4))
def test_write_records_round_trips(tmp_path_factory, text, x, size):
    path = tmp_path_factory.getbasetemp() / 'round_trip.jsonl'
    expression = 'a\u2028\n' + text.replace('\0', '')
    records = [Record('a.jpg', expression, ((x, 0, x + size, size),), extra={'x': text + '\ud800'})]
    assert write_records(path, records) == 1
    assert list(read_records(path)) == records


def test_write_records_keeps_original_when_in_place_rewrite_fails(tmp_path):
    path = tmp_path / 'r.jsonl'
    path.write_bytes(LINE + b'\nbroken')
    with pytest.raises(InputError):
        write_records(path, read_records(path))
    assert path.read_bytes() == LINE + b'\nbroken'


def test_photo_path_resolves_relative_paths():
    record = Record('images/a.jpg', 'it', (), source='data/r.jsonl')
    assert photo_path(record) == Path('data/images/a.jpg')
    assert photo_path(record, 'root') == Path('root/images/a.jpg')
    assert photo_path(Record('/images/a.jpg', 'it', ()), 'root') == Path('/images/a.jpg')


@pytest.mark.parametrize('name', ['x.parquet', 'new.PNG', 'a.jpg', 'x.jsonl.gz', 'model.pth'])
def test_write_records_rejects_suffix_of_other_format(tmp_path, name):
    with pytest.raises(InputError, match='the output is JSON Lines, not a'):
        write_records(tmp_path / name, [])
    assert not (tmp_path / name).exists()


def test_read_predictions_round_trips(tmp_path):
    absent = Prediction('a.jpg', 'a tuba', False, 0.0, (5, 5, 5, 5))
    assert PREDICTION.to_json()['boxes'] == [[1, 2, 3, 4]]
    assert absent.to_json() == {
        'image': 'a.jpg',
        'text': 'a tuba',
        'present': False,
        'score': 0,
        'boxes': [],
        'scores': [],
        'candidate': [5, 5, 5, 5],
    }
    write_jsonl(tmp_path / 'p', [PREDICTION.to_json(), absent.to_json()])
    assert list(read_predictions(tmp_path / 'p')) == [PREDICTION, absent]


@pytest.mark.parametrize(
    ('line', 'expected_message'),
    [
        (make_error_line('a.jpg', 'it', InputError('a.jpg: corrupt')), 'failed.*a.jpg: corrupt'),
        ({'image': 'a.jpg', 'text': 'it', 'score': 1}, '"boxes" is missing'),
        (PREDICTION.to_json() | {'present': 'false'}, 'true or false'),
        (PREDICTION.to_json() | {'score': 90}, 'from 0 to 1'),
        (PREDICTION.to_json() | {'score': float('nan')}, 'from 0 to 1'),
        (PREDICTION.to_json() | {'candidate': 7}, 'four numbers'),
        (PREDICTION.to_json() | {'candidate': [9, 9, 3, 4]}, 'inverted'),
        (PREDICTION.to_json() | {'boxes': []}, '"present" is true'),
        (PREDICTION.to_json() | {'boxes': [[0, 0, 9, 9]]}, '"present" is true'),
        (PREDICTION.to_json() | {'present': False}, '"present" is false'),
    ],
)
def test_read_predictions_reports_invalid_line(tmp_path, line, expected_message):
    write_jsonl(tmp_path / 'p', [PREDICTION.to_json(), line])
    with pytest.raises(InputError, match=f'p:2: .*{expected_message}'):
        list(read_predictions(tmp_path / 'p'))


def test_predictions_output_is_replaceable_only_while_unchanged(tmp_path):
    output = make_predictions_output(tmp_path / 'p.jsonl')
    write_predictions(output.path, [PREDICTION.to_json()])
    assert output.is_replaceable(output.path)
    write_jsonl(output.path, [PREDICTION.to_json() | {'text': 'corrected'}])
    assert not output.is_replaceable(output.path)


@pytest.mark.parametrize(('opening', 'closing'), [('[', ']'), ('{"a":', '}')])
def test_read_records_limits_nesting_depth(tmp_path, opening, closing):
    def read_nested(depth):
        value = f'{opening * depth}0{closing * depth}'
        (tmp_path / 'r').write_text(f'{{"image": "a", "text": "b", "boxes": [], "x": {value}}}')
        return list(read_records(tmp_path / 'r'))

    assert len(read_nested(99)) == 1
    for depth in (100, 5000):
        with pytest.raises(InputError, match='r:1: invalid JSON: nested too deeply'):
            read_nested(depth)
