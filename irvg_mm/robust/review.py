"""Export false alarms to a CSV file for manual review, and import the reviewed file."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from irvg_mm.converters.csv import read_csv, write_csv
from irvg_mm.errors import InputError
from irvg_mm.language.expression_index import create_false_alarm, normalize_text
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable
from irvg_mm.robust.generator import ImageRecordIndex
from irvg_mm.utils.spreadsheet import CsvReader, normalize_column_name
from irvg_mm.utils.text import quote_value

_REVIEW_COLUMNS = ('source_text', 'reject')
_REJECT_VALUES = frozenset({'x', 'y', 'yes', 'true', '1', 'reject', 'rejected'})
_ACCEPT_VALUES = frozenset({'', 'n', 'no', 'false', '0', 'keep', 'ok'})


class ReviewResult(NamedTuple):
    """The accepted false alarms, and the number of rejected rows."""

    accepted: list[Record]
    num_rejected: int


def export_review(path: str | Path, false_alarms: Iterable[Record]) -> int:
    """Write `false_alarms` to the CSV `path` with an empty `reject` column; return the count."""
    rows = (replace(r, extra={'source_text': r.extra['source_text']}) for r in false_alarms)
    return write_csv(path, rows, _REVIEW_COLUMNS)


def import_review(path: str | Path, table: RecordTable) -> ReviewResult:
    """Read the reviewed CSV `path`, and return its accepted rows in the order of `table`.

    A row supplies `text` and `kind`. All other fields come from its source record in `table`,
    except that a swap is a plural if the record that supplied its text is one.
    """
    # If `reject` were renamed, every row would silently be accepted.
    header = set(map(normalize_column_name, CsvReader(path, ('image', 'text'), 'utf-8-sig').header))
    for name in _REVIEW_COLUMNS:
        if normalize_column_name(name) not in header:
            raise InputError(f'{path}: the column "{name}" of the exported file is missing')
    images = ImageRecordIndex(table)
    indices_by_path_and_text: dict[tuple[str, str], deque[int]] = {}
    index_by_image_and_text: dict[tuple[int, str], int] = {}
    index_by_text: dict[str, int] = {}
    for index, record in enumerate(table):
        if record.boxes:
            text = normalize_text(record.text)
            indices_by_path_and_text.setdefault((record.image, text), deque()).append(index)
            index_by_image_and_text.setdefault((images.get_image_id(index), text), index)
            index_by_text.setdefault(text, index)
    accepted, num_rejected = [], 0
    for row in read_csv(path):
        cells = {normalize_column_name(name): value for name, value in row.extra.items()}
        source_text, reject = (cells.get(normalize_column_name(n), '') for n in _REVIEW_COLUMNS)
        if _parse_reject_cell(row, reject):
            num_rejected += 1
            continue
        indices = indices_by_path_and_text.get((row.image, normalize_text(source_text)))
        if not indices:
            raise InputError(
                f'{row.location}: {table[0].source} has no target {quote_value(source_text)} '
                f'in {row.image}; do not change the columns "image" and "source_text"'
            )
        # Source records with equal texts are consumed in the order of the export.
        index = indices.popleft() if len(indices) > 1 else indices[0]
        text = normalize_text(row.text)
        true_index = index_by_image_and_text.get((images.get_image_id(index), text))
        _validate_row(row, None if true_index is None else table[true_index])
        text_source = table[index_by_text.get(text, index) if row.kind == 'swap' else index]
        false_alarm = create_false_alarm(table[index], row.text, row.kind or '', text_source)
        accepted.append((index, false_alarm))
    if not accepted:
        raise InputError(f'{path}: no accepted rows; {num_rejected:,} were rejected')
    return ReviewResult([r for _, r in sorted(accepted, key=itemgetter(0))], num_rejected)


def _parse_reject_cell(row: Record, cell: str) -> bool:
    value = cell.strip().casefold()
    if value not in _REJECT_VALUES | _ACCEPT_VALUES:
        raise InputError(
            f'{row.location}: "reject" is {quote_value(cell)}; '
            'expected x to reject the row, or an empty cell'
        )
    return value in _REJECT_VALUES


def _validate_row(row: Record, true_record: Record | None) -> None:
    """Check that `row` is a false alarm. `true_record` is a positive with its image and text."""
    if row.boxes:
        raise InputError(f'{row.location}: a false alarm has no box; clear it, or reject the row')
    if not row.kind:
        raise InputError(f'{row.location}: "kind" is empty')
    if true_record:
        raise InputError(
            f'{row.location}: {quote_value(row.text)} has a target at {true_record.location}; '
            'change the text, or reject the row'
        )
