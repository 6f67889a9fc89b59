import csv
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.converters.csv import read_csv, write_csv
from irvg_mm.errors import InputError
from irvg_mm.records import Record, photo_path

HEADER = 'image,text,x1,y1,x2,y2\n'
COMMA_CSV = HEADER + 'in/é.jpg,"a café, shut",0.1,2,1234.5,40\nin/b.jpg,a tuba,,,,\n'
SEMICOLON_CSV = (
    'image;text;x1;y1;x2;y2\nin/é.jpg;a café, shut;0,1;2;1234,5;40\nin/b.jpg;a tuba;;;;\n'
)
RECORDS = [
    Record('in/é.jpg', 'a café, shut', ((0.1, 2, 1234.5, 40),)),
    Record('in/b.jpg', 'a tuba', ()),
]


def read_csv_text(tmp_path, text):
    (tmp_path / 'a.csv').write_bytes(text.encode())
    return list(read_csv(tmp_path / 'a.csv'))


@pytest.mark.parametrize(
    'text',
    [
        COMMA_CSV,
        '\ufeff' + COMMA_CSV.replace('\n', '\r\n'),
        COMMA_CSV.replace('\n', '\r'),
        SEMICOLON_CSV,
        SEMICOLON_CSV.replace('1234,5', '1.234,5'),
        SEMICOLON_CSV.replace(';', '\t'),
        SEMICOLON_CSV.replace(';', ' ; '),
        'sep=;\nLabels, March;;;;;\n;;;;;\n' + SEMICOLON_CSV,
        COMMA_CSV.replace(HEADER, 'Image, TEXT ,X_1,Y1,X2,Y2,,\n\n,,,,,\n'),
        COMMA_CSV.replace('0.1', '\uff10\uff0e\uff11'),
        COMMA_CSV.replace('in/', 'in\\'),
        COMMA_CSV.replace('1234.5', '"1,234.5"'),
        COMMA_CSV.replace('x1,y1,x2,y2', 'x,y,w,h').replace('1234.5,40', '1234.4,38'),
        COMMA_CSV + HEADER,
    ],
)
def test_read_csv_accepts_spreadsheet_dialects(tmp_path, text):
    assert read_csv_text(tmp_path, text) == RECORDS


@pytest.mark.parametrize(
    ('cells', 'x2'),
    [('0,5;0;1.234', 1234), ('0.5;0;1.234', 1.234), ('0;0;1,234', 1.234), ('0;0;123.456', 123.456)],
)
def test_read_csv_infers_decimal_mark_from_other_cells(tmp_path, cells, x2):
    (record,) = read_csv_text(tmp_path, f'image;text;x1;y1;x2;y2\na;b;{cells};9\n')
    assert record.boxes[0][2] == x2


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        (HEADER + 'a,"two\nlines",,,,\n\na,b,1,2,,4\n', 'a.csv:5: "x2" is empty'),
        (HEADER + 'a,b,1,2,nan,4\n', ':2: "x2" must be a number'),
        (HEADER + 'a,b,1,2,"1,234",4\n', 'write 1234 or 1,2340'),
        (HEADER + 'a,b,9,9,3,4\n', 'inverted'),
        (HEADER + 'a,,1,2,3,4\n', ':2: "text" is empty'),
        (HEADER + 'a,b, c,1,2,3,4\n', ':2: the row has 7 cells'),
        (HEADER + 'a,"b,1,2,3,4\na,b,1,2,3,4\n', ':2: invalid CSV'),
        (HEADER + 'a,b\na,c,,,,\na,d,,\n', ':2: the row has 2 cells, the header 6'),
        (HEADER + 'a,b\na,c,,,,\na,d,,\n', 'line 4: the row has 4 cells'),
        ('image,text,x1,y1,x2,y2,width,height\na,b,2,3,4,64,48\n', 'has 7 cells'),
        (HEADER + 'a,"b,1,2,3,4\na,c,,,,\na,12",1,2,3,4\n', 'opened in line 2 runs to line 4'),
        ('image;x;y;w;h;text\n\na;1;2;3;4;"b\na;5;6;7;8;c"\n', 'line 3 runs to line 4'),
        ('image,text\na,b\n', ':1: the header needs'),
        ('image,text,Text,x,y,w,h\n', 'duplicate column'),
        ('', 'no header row'),
    ],
)
def test_read_csv_reports_line_and_reason(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_csv_text(tmp_path, text)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text('=+-@\'";,\t\r\n aé', max_size=8).filter(str.strip))
def test_write_csv_round_trips_text_and_escapes_formulas(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / 'round_trip.csv'
    records = [Record('a.jpg', text, ((1, 2.125, 30, 40),), 64, 48, 'noun', {'source_text': text})]
    assert write_csv(path, records, ['source_text', 'keep']) == 1
    assert list(read_csv(path)) == records
    assert path.read_bytes().startswith(b'\xef\xbb\xbf')
    for delimiter in ',;\t':
        with path.open(encoding='utf-8-sig', newline='') as stream:
            cells = [cell for row in csv.reader(stream, delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip(' ').startswith(tuple('=+-@')) for cell in cells)


@pytest.mark.parametrize('boxes', [None, ((0, 0, 1, 1), (0, 0, 2, 2))])
def test_write_csv_rejects_unlabeled_and_multi_target_records(tmp_path, boxes):
    with pytest.raises(InputError, match='one box or an absent target'):
        write_csv(tmp_path / 'a.csv', [Record('a.jpg', 'b', boxes)])
    assert not list(tmp_path.iterdir())


def test_csv_image_paths_resolve_from_symlinked_output(run_convert):
    for directory in ('labels', 'disk/deep'):
        Path(directory).mkdir(parents=True)
    Path('link').symlink_to('disk/deep')
    Path('labels/a.jpg').touch()
    Path('labels/a.csv').write_text(HEADER + 'a.jpg,b,,,,\n/p/a.jpg,b,,,,\nC:\\p\\a.jpg,b,,,,\n')
    records, _ = run_convert('csv', 'labels/a.csv', output='link/out.jsonl')
    assert photo_path(records[0]).samefile('labels/a.jpg')
    assert [record.image for record in records[1:]] == ['/p/a.jpg', 'C:/p/a.jpg']
    Path('labels/a.jpg').unlink()  # A missing image keeps its name, for use with an image root.
    assert run_convert('csv', 'labels/a.csv')[0][0].image == 'a.jpg'


def test_csv_requires_flag_for_other_encoding(run_convert, run_failing_convert):
    Path('a.csv').write_text(COMMA_CSV, encoding='cp1252')
    assert '--encoding' in run_failing_convert('csv', 'a.csv')
    assert 'not a text encoding' in run_failing_convert('csv', 'a.csv', '--encoding', 'tuba')
    assert run_convert('csv', 'a.csv', '--encoding', 'cp1252')[0] == RECORDS


def test_csv_error_lists_every_invalid_row(run_failing_convert):
    rows = ['image,text,x1,y1,x2,y2', 'a.jpg,it,9,9,1,1', 'a.jpg,it,,,,', 'a.jpg,,1,1,9,9']
    Path('a.csv').write_text('\n'.join(rows))
    assert re.search(
        r'a\.csv:2: .*inverted.* line 4: "text" is empty', run_failing_convert('csv', 'a.csv')
    )


def test_csv_rejects_unclosed_quote_that_merges_rows(run_failing_convert, run_convert, tmp_path):
    prefix = 'image,text,x1,y1,x2,y2\na.png,"the zebra\n'
    (tmp_path / 'a.csv').write_text(prefix + 'a.png,pipe 3",20,30,60,90\n')
    assert 'the quote opened in line 2 runs to line 3' in run_failing_convert('csv', 'a.csv')
    (tmp_path / 'a.csv').write_text(prefix + 'on the left, big",20,30,60,90\n')
    assert len(run_convert('csv', 'a.csv')[0]) == 1


def test_csv_skips_alternative_and_failed_predictions(run_convert):
    rows = [
        'image,text,Answer,Score,x1,y1,x2,y2',
        'a.jpg,the cups,present,0.9,1,1,9,9',
        'a.jpg,the cups,present,0.8,11,1,19,9',
        'a.jpg,the cups,alternative,0.1,2,2,5,5',
        'a.jpg,a tuba,absent,0.1,,,,',
        'b.jpg,a tuba,failed,,,,,',
    ]
    Path('a.csv').write_text('\n'.join(rows))
    records, stdout = run_convert('csv', 'a.csv')
    assert [record.boxes for record in records] == [((1, 1, 9, 9), (11, 1, 19, 9)), ()]
    assert '1 (alternative prediction)' in stdout and '1 (failed prediction)' in stdout
