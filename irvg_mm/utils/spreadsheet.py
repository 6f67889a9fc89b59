"""Read and write CSV files that are edited in spreadsheet applications."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from irvg_mm.errors import InputError
from irvg_mm.utils.fileio import atomic_write
from irvg_mm.utils.text import quote_value

_MAX_TITLE_LINES = 50
_DELIMITERS = ',;\t|'
_FILE_NAME_CELL = re.compile(rf'\w\.[a-z]\w{{2,3}}\s*([{_DELIMITERS}]|$)', re.IGNORECASE)

# An application that expects another delimiter starts a cell after a semicolon, tab or newline.
_CELL_START = r'(?:^|(?<=[;\t\r\n]))'
_FORMULA_START = r"""(?=['" ]*[=+\-@])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_ESCAPED_FORMULA = re.compile(f"{_CELL_START}'{_FORMULA_START}")

_SIMPLE_NUMBER = re.compile(r'[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?')
_GROUPED_NUMBER = re.compile(
    r"(?P<integer>[+-]?[1-9]\d{0,2}(?P<separator>[.,'\u2019\s])\d{3}(?:(?P=separator)\d{3})*)"
    r'(?:(?!(?P=separator))(?P<mark>[.,])(?P<fraction>\d+))?'
)
_AMBIGUOUS_NUMBER = re.compile(r'[+-]?(?P<integer>[1-9]\d{0,2})(?P<mark>[.,])\d{3}')


def escape_cell(text: str) -> str:
    """Add apostrophes to `text` that prevent formula injection and preserve outer whitespace."""
    text = _UNESCAPED_FORMULA.sub("'", text)
    return f"'{text}'" if _has_outer_whitespace(text) else text


def unescape_cell(cell: str) -> str:
    """Return the text from which `escape_cell` produced `cell`."""
    if "'" not in cell:
        return cell
    if cell[0] == cell[-1] == "'" and _has_outer_whitespace(cell):
        cell = cell[1:-1]
    return _ESCAPED_FORMULA.sub('', cell)


def _has_outer_whitespace(text: str) -> bool:
    unquoted = text.strip("'")
    return unquoted != unquoted.strip()


def write_spreadsheet(
    path: str | Path, columns: Iterable[str], rows: Iterable[Iterable[object]]
) -> int:
    """Write `rows` of already escaped cells to `path` atomically, and return the row count."""
    row_count = 0
    with atomic_write(path) as stream:
        stream.write('\ufeff')  # Without a byte-order mark, Excel assumes the local code page.
        writer = csv.writer(stream)
        writer.writerow(map(escape_cell, columns))
        for row in rows:
            writer.writerow(row)
            row_count += 1
    return row_count


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without whitespace, hyphens and underscores."""
    return re.sub(r'[\s_\-\ufeff]', '', name).lower()


class CsvReader:
    """A CSV reader that detects the delimiter and skips title lines above the header.

    Args:
        path: The CSV file.
        required_columns: Normalized column names. The header is the first line that has them all.
        encoding: The text encoding of the file.
    """

    def __init__(self, path: str | Path, required_columns: Sequence[str], encoding: str) -> None:
        self.path = str(path)
        self._encoding = encoding
        self.header_line, self.delimiter, self.header = self._find_header(required_columns)

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the stripped cells of each non-empty row."""
        column_count, first_line = len(self.header), self.header_line + 1
        # An unclosed quote merges several rows into one cell. To detect this, count the lines of
        # the current row that have enough delimiters to be rows, and look for file names in them.
        full_line_count, has_later_file_name = 0, False

        def iter_body_lines() -> Iterator[str]:
            nonlocal full_line_count, has_later_file_name
            for number, text in islice(enumerate(self._iter_lines(), 1), self.header_line, None):
                if text.count(self.delimiter) >= column_count - 1:
                    full_line_count += 1
                    has_later_file_name |= number > first_line and bool(
                        _FILE_NAME_CELL.search(text)
                    )
                yield text

        reader = csv.reader(
            iter_body_lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        try:
            for row in reader:
                last_line = self.header_line + reader.line_num
                if has_later_file_name or full_line_count > 1:
                    raise InputError(
                        f'{self.path}:{first_line}: the quote opened in line {first_line} runs to '
                        f'line {last_line} and merges several rows; close it or remove it'
                    )
                cells = [cell.strip() for cell in row]
                if not any(cells[column_count:]):
                    del cells[column_count:]
                if any(cells) and cells != self.header:  # Concatenated files repeat the header.
                    yield first_line, cells
                first_line, full_line_count = last_line + 1, 0
        except csv.Error as error:
            raise InputError(
                f'{self.path}:{first_line}: invalid CSV ({error}); check the quotes in this row'
            ) from None

    def check_cell_count(self, cells: list[str]) -> None:
        """Raise an `InputError` unless `cells` has the length of the header."""
        if len(cells) != len(self.header):
            delimiter = quote_value(self.delimiter)
            hint = (
                f'quote any cell that contains {delimiter}'
                if len(cells) > len(self.header)
                else f'keep the {delimiter} of each empty cell'
            )
            raise InputError(
                f'the row has {len(cells)} cells, the header {len(self.header)}; {hint}'
            )

    def _find_header(self, required_columns: Sequence[str]) -> tuple[int, str, list[str]]:
        for line_number, line in enumerate(islice(self._iter_lines(), _MAX_TITLE_LINES + 1), 1):
            for delimiter in _DELIMITERS:
                with suppress(csv.Error):
                    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                    if set(required_columns) <= set(map(normalize_column_name, row)):
                        header = [cell.strip() for cell in row]
                        while not header[-1]:
                            header.pop()
                        return line_number, delimiter, header
        raise InputError(
            f'{self.path}: no header row with the columns {" and ".join(required_columns)} '
            f'in the first {_MAX_TITLE_LINES + 1} lines'
        )

    def _iter_lines(self) -> Iterator[str]:
        try:
            with Path(self.path).open(encoding=self._encoding, newline='') as stream:
                yield from stream
        except OSError as error:
            raise InputError(f'{self.path}: cannot read: {error.strerror or error}') from None
        except UnicodeError:
            raise InputError(
                f'{self.path}: not {self._encoding.removesuffix("-sig").upper()} text; save it '
                'as "CSV UTF-8" (irvg convert csv also takes --encoding, such as cp1252 or utf-16)'
            ) from None
        except LookupError:
            raise InputError(f'{quote_value(self._encoding)} is not a text encoding') from None


class NumberParser:
    """Parse the numbers of one CSV file, whose decimal mark is a point or a comma.

    The mark in 1.234 or 1,234 may also be a thousands separator. The file's unambiguous numbers
    decide. Failing that, the decimal mark is a comma if the delimiter is ';', and else a point.

    Args:
        delimiter: The file's delimiter.
        numeric_cells: The file's numbers, consumed only if an ambiguous one is parsed.
    """

    def __init__(self, delimiter: str, numeric_cells: Iterable[str]) -> None:
        self._default_mark = ',' if delimiter == ';' else '.'
        self._numeric_cells = numeric_cells

    def parse_cell(self, cell: str, column: str) -> float:
        """Return the number in `cell`. Errors name `column`."""
        cell = unicodedata.normalize('NFKC', cell).replace('\u2212', '-')
        if match := _AMBIGUOUS_NUMBER.fullmatch(cell):
            if not self._is_decimal_mark(match['mark'], cell, column):
                return float(cell.replace(match['mark'], ''))
        elif not _SIMPLE_NUMBER.fullmatch(cell):
            if not (match := _GROUPED_NUMBER.fullmatch(cell)):
                raise InputError(f'"{column}" must be a number, got {quote_value(cell)}')
            integer = match['integer'].replace(match['separator'], '')
            return float(f'{integer}.{match["fraction"] or 0}')
        return float(cell.replace(',', '.'))

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return set(filter(None, map(_detect_decimal_mark, self._numeric_cells)))

    def _is_decimal_mark(self, mark: str, cell: str, column: str) -> bool:
        if len(self._decimal_marks) == 1:
            return mark in self._decimal_marks
        if mark == self._default_mark:
            return True
        raise InputError(
            f'"{column}" is {cell}, which may have a decimal mark or a thousands separator; '
            f'write {cell.replace(mark, "")} or {cell}0'
        )


def _detect_decimal_mark(cell: str) -> str | None:
    """Return the decimal mark of `cell`, or None if it has none or is ambiguous."""
    if match := _AMBIGUOUS_NUMBER.fullmatch(cell):
        # No image is 100,000 pixels wide, so the mark in 123.456 is decimal.
        return match['mark'] if len(match['integer']) == 3 else None
    if match := _GROUPED_NUMBER.fullmatch(cell):
        return match['mark']
    if _SIMPLE_NUMBER.fullmatch(cell):
        return next((mark for mark in '.,' if mark in cell), None)
    return None
