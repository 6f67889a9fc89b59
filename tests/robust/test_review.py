import csv

import pytest

from irvg_mm.errors import InputError
from irvg_mm.language.expression_index import create_false_alarm
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable
from irvg_mm.robust.review import export_review, import_review

TEXTS = ['=a red gong', 'a red café sign', 'a red tuba']
TABLE = RecordTable(
    Record('a.jpg', text, ((0, 0, 5, 5),), extra={'id': n}, source='r.jsonl', line=n + 1)
    for n, text in enumerate(TEXTS)
)
FALSE_ALARMS = [
    Record(
        'a.jpg',
        text.replace('red', 'blue'),
        (),
        kind='attribute',
        extra={'id': n, 'source_text': text},
    )
    for n, text in enumerate(TEXTS)
]


def run_review(path, changes, rename_column=str.title):
    """Export, apply `changes` by row index, save reversed with semicolons, and import."""
    export_review(path, FALSE_ALARMS)
    with path.open(encoding='utf-8-sig', newline='') as stream:
        rows = [row | changes.get(n, {}) for n, row in enumerate(csv.DictReader(stream))]
    assert not any(str(cell).startswith('=') for row in rows for cell in row.values())
    with path.open('w', encoding='utf-8-sig', newline='') as stream:
        writer = csv.writer(stream, delimiter=';')
        writer.writerows([map(rename_column, rows[0]), *(row.values() for row in reversed(rows))])
    return import_review(path, TABLE)


def test_import_review_accepts_rejects_and_corrects_rows(tmp_path):
    assert run_review(tmp_path / 's.csv', {}) == (FALSE_ALARMS, 0)
    accepted, num_rejected = run_review(
        tmp_path / 's.csv', {1: {'reject': ' X'}, 2: {'text': 'a pink tuba'}}
    )
    assert ([record.text for record in accepted], num_rejected) == (
        ['=a blue gong', 'a pink tuba'],
        1,
    )
    assert accepted[1].extra == {'id': 2, 'source_text': 'a red tuba'}


def test_import_review_copies_plural_family_from_text_source(tmp_path):
    boxes = (0, 0, 5, 5), (6, 0, 9, 5)
    gongs = Record('a.jpg', 'the red gongs', boxes)
    bells = Record('a.jpg', 'both bells', boxes, extra={'family': 'plural'})
    tuba = Record('b.jpg', 'a tuba', boxes[:1])
    false_alarms = [
        create_false_alarm(gongs, 'the blue gongs', 'attribute', gongs),
        create_false_alarm(bells, tuba.text, 'swap', tuba),
        create_false_alarm(tuba, gongs.text, 'swap', gongs),
    ]
    export_review(tmp_path / 's.csv', false_alarms)
    accepted, _ = import_review(tmp_path / 's.csv', RecordTable([gongs, bells, tuba]))
    assert [record.extra.get('family') for record in accepted] == ['plural', None, 'plural']


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        ({'reject': 'maybe'}, '"reject" is "maybe"'),
        ({'text': 'The red tuba'}, 'has a target at r.jsonl:3'),
        ({'image': 'b.jpg'}, 'r.jsonl has no target'),
        ({'x1': 1, 'y1': 1, 'x2': 4, 'y2': 4}, 'a false alarm has no box'),
    ],
)
def test_import_review_reports_invalid_row(tmp_path, change, message):
    with pytest.raises(InputError, match=f's.csv:4: .*{message}'):
        run_review(tmp_path / 's.csv', {0: change})


def test_import_review_requires_reject_column(tmp_path):
    with pytest.raises(InputError, match='the column "reject"'):
        run_review(tmp_path / 's.csv', {}, lambda name: name.replace('reject', 'wrong'))
