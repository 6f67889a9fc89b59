"""Records and predictions as CSV files, with at most one box per row."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from irvg_mm.converters.base import Conversion, ConversionSummary, parse_xywh_box
from irvg_mm.converters.readers import Entry
from irvg_mm.errors import InputError
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable, make_path_rebaser
from irvg_mm.utils.fileio import write_checksum_file
from irvg_mm.utils.spreadsheet import (
    CsvReader,
    NumberParser,
    escape_cell,
    normalize_column_name,
    unescape_cell,
    write_spreadsheet,
)
from irvg_mm.utils.text import quote_value

_MAX_LISTED_ERRORS = 20
_XYXY_COLUMNS = ('x1', 'y1', 'x2', 'y2')
_XYWH_LAYOUTS = (('x', 'y', 'w', 'h'), ('x', 'y', 'width', 'height'))
_BOX_LAYOUTS = (_XYXY_COLUMNS, ('xmin', 'ymin', 'xmax', 'ymax'), *_XYWH_LAYOUTS)
_PREDICTION_COLUMNS = ('text', 'answer', 'score', *_XYXY_COLUMNS, 'unmatched', 'truncated', 'error')


def convert(source: Path, output: Path, encoding: str = 'utf-8-sig') -> Conversion:
    """Convert the CSV file `source`, making its image paths relative to `output`."""
    summary = ConversionSummary()
    table = RecordTable(_merge_targets(read_csv(source, encoding, summary)))
    return Conversion(map(make_path_rebaser(table, output), table), summary=summary)


def _merge_targets(records: Iterable[Record]) -> Iterator[Record]:
    """Merge the rows that `irvg predict` writes for the several targets of one text."""
    for _, group in groupby(records, lambda r: (r.image, r.text, r.extra.get('frame'))):
        first, *others = rows = list(group)
        if others and all(row.extra.get('answer') == 'present' for row in rows):
            rows = [replace(first, boxes=tuple({b: 0 for row in rows for b in row.boxes or ()}))]
        yield from rows


def read_csv(
    path: str | Path, encoding: str = 'utf-8-sig', summary: ConversionSummary | None = None
) -> Iterator[Record]:
    """Yield one record per row of `path`.

    `image` is not modified. Non-empty cells of unknown columns are stored in `extra` as strings.
    The alternative and failed rows of `irvg predict` are no labels, and are counted in `summary`.

    Raises:
        InputError: After the last row, listing the invalid rows.
    """
    reader = CsvReader(path, ('image', 'text'), encoding)
    parser, summary = _RowParser(reader), summary or ConversionSummary()
    errors = []
    for line, cells in reader.iter_rows():
        try:
            reader.check_cell_count(cells)
            fields = parser.parse_row(cells)
            if parser.has_predictions and fields.get('answer') in ('alternative', 'failed'):
                summary.add_skipped(f'{fields["answer"]} prediction', fields['image'])
            else:
                yield Record.from_json(fields, reader.path, line)
        except InputError as error:
            errors.append((line, error.reason))
    if errors:
        (first_line, first_reason), *others = errors
        messages = [f'{reader.path}:{first_line}: {first_reason}']
        messages += [f'line {line}: {reason}' for line, reason in others[:_MAX_LISTED_ERRORS]]
        if len(others) > _MAX_LISTED_ERRORS:
            messages.append(f'and {len(others) - _MAX_LISTED_ERRORS:,} more invalid rows')
        raise InputError(' | '.join(messages))


class _RowParser:
    """Convert the cells of a row to the JSON fields of a record, according to the header."""

    def __init__(self, reader: CsvReader) -> None:
        keys = [normalize_column_name(name) for name in reader.header]
        location = f'{reader.path}:{reader.header_line}'
        box_keys = next((layout for layout in _BOX_LAYOUTS if set(layout) <= set(keys)), None)
        if box_keys is None:
            raise InputError(
                f'{location}: the header needs the columns x1, y1, x2, y2 or x, y, w, h; '
                f'got {quote_value(reader.header)}'
            )
        self.has_predictions = {'answer', 'score'} <= set(keys)
        standard_keys = {'image', 'text', 'kind', *(['answer', 'frame'] * self.has_predictions)}
        self._is_xywh = box_keys in _XYWH_LAYOUTS
        # Each list has (field name, column index) pairs.
        self._box_columns = [(key, keys.index(key)) for key in box_keys]
        self._size_columns: list[tuple[str, int]] = []
        self._text_columns: list[tuple[str, int]] = []
        for index, (key, name) in enumerate(zip(keys, reader.header, strict=True)):
            if key and keys.index(key) < index:
                raise InputError(f'{location}: duplicate column {quote_value(name)}')
            if key in box_keys or not key:
                continue
            if key == 'boxes':
                raise InputError(f'{location}: "boxes" conflicts with the box columns; rename it')
            if key in ('width', 'height'):
                self._size_columns.append((key, index))
            else:
                field_name = key if key in standard_keys else unescape_cell(name)
                self._text_columns.append((field_name, index))
        box_cells = (
            cells[index]
            for _, cells in reader.iter_rows()
            if len(cells) == len(keys)
            for _, index in self._box_columns
        )
        self._number_parser = NumberParser(reader.delimiter, box_cells)

    def parse_row(self, cells: list[str]) -> dict[str, object]:
        fields: dict[str, object] = {'image': '', 'text': '', 'boxes': self._parse_boxes(cells)}
        for name, index in self._text_columns:
            if cells[index]:
                fields[name] = unescape_cell(cells[index])
        for name, index in self._size_columns:
            if cells[index]:
                fields[name] = self._number_parser.parse_cell(cells[index], name)
        return fields

    def _parse_boxes(self, cells: list[str]) -> list[list[float]]:
        empty_columns = [name for name, index in self._box_columns if not cells[index]]
        if len(empty_columns) == len(self._box_columns):
            return []
        if empty_columns:
            raise InputError(
                f'"{empty_columns[0]}" is empty; fill all four box cells, or none for an absent '
                'target'
            )
        box = [self._number_parser.parse_cell(cells[i], name) for name, i in self._box_columns]
        if self._is_xywh and min(box[2:]) <= 0:
            raise InputError(f'the box {quote_value(box)} needs a positive width and height')
        return [list(parse_xywh_box(box)) if self._is_xywh else box]


def write_csv(
    path: str | Path, records: Iterable[Record], extra_columns: Iterable[str] = ()
) -> int:
    """Write `records` to `path` atomically, and return their count.

    `extra_columns` are the keys of `Record.extra` to write. A missing key gives an empty cell.
    """
    columns = ['image', 'text', *_XYXY_COLUMNS, 'width', 'height', 'kind']
    columns += [name for name in dict.fromkeys(extra_columns) if name not in columns]

    def format_row(record: Record) -> list[str]:
        if record.boxes is None or len(record.boxes) > 1:
            raise InputError(f'{record.location}: a CSV row must have one box or an absent target')
        box = record.boxes[0] if record.boxes else (None,) * 4
        values = record.to_json() | dict(zip(_XYXY_COLUMNS, box, strict=True))
        return [_format_cell(values.get(name)) for name in columns]

    return write_spreadsheet(path, columns, map(format_row, records))


def _format_cell(value: object) -> str:
    if value is None:
        return ''
    if isinstance(value, (int, float)):
        return json.dumps(value).removesuffix('.0')
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    # A file name that is not valid UTF-8 contains surrogates.
    return escape_cell(text.encode(errors='backslashreplace').decode())


def is_csv_path(path: str | Path) -> bool:
    """Return whether `path` ends with '.csv', in any case."""
    return str(path).lower().endswith('.csv')


def write_prediction_csv(path: str | Path, lines: Iterable[Entry], *, is_video: bool) -> int:
    """Write prediction `lines` to `path` atomically, one row per box, and return the row count.

    `is_video` adds the columns `frame` and `time`.
    """
    columns = ['image', *(('frame', 'time') if is_video else ()), *_PREDICTION_COLUMNS]
    rows = (
        [
            _format_cell(value) if isinstance(value, str) else value
            for value in map(row.get, columns)
        ]
        for line in lines
        for row in _iter_prediction_rows(line)
    )
    row_count = write_spreadsheet(path, columns, rows)
    write_checksum_file(path, 'predict')
    return row_count


def _iter_prediction_rows(line: Entry) -> Iterator[Entry]:
    row = line | {'unmatched': ' '.join(line.get('unmatched', ()))}
    if 'error' in line:
        yield row | {'answer': 'failed'}
        return
    if not line['present']:
        yield row | {'answer': 'absent'}
    detections = [('present', *pair) for pair in zip(line['boxes'], line['scores'], strict=True)]
    for alternative in line.get('alternatives', ()):
        detections.append(('alternative', alternative['box'], alternative['score']))
    for status, box, score in detections:
        yield row | {'answer': status, 'score': score} | dict(zip(_XYXY_COLUMNS, box, strict=True))
