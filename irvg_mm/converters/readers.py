"""Read annotation files, and report malformed entries with their location."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from irvg_mm.errors import InputError
from irvg_mm.records.schema import MAX_COORDINATE
from irvg_mm.utils.text import quote_value

#: A JSON object, parquet row or unpickled dict whose values are not validated yet.
type Entry = dict[str, Any]

# What parsing code raises on a value of the wrong structure. `InputError` is a `ValueError`.
_SCHEMA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


@contextmanager
def wrap_schema_errors(location: str | Path, schema: str) -> Iterator[None]:
    """Convert parsing errors to an `InputError` that names `location` and the expected `schema`."""
    try:
        yield
    except _SCHEMA_ERRORS as error:
        if isinstance(error, InputError):
            raise error.with_location(str(location)) from None
        missing_key = f'"{error.args[0]}" is missing; ' if isinstance(error, KeyError) else ''
        raise InputError(f'{missing_key}expected {schema}', location=str(location)) from None


def parse_entries[Input, Output](
    entries: Iterable[Input], parse: Callable[[Input], Iterable[Output]], path: Path, schema: str
) -> Iterator[Output]:
    """Chain `parse(entry)` over `entries`. Errors name `path`, the entry number and `schema`."""
    for entry_number, entry in enumerate(entries, 1):
        with wrap_schema_errors(f'{path}: entry {entry_number}', schema):
            yield from parse(entry)


def require_list(document: object, path: Path, entry_schema: str) -> list[Any]:
    """Return `document`, the content of `path`, or raise an `InputError` if it is not a list."""
    if not isinstance(document, list):
        raise InputError(f'{path}: expected a list in which each entry is {entry_schema}')
    return document


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, or raise an `InputError`."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f'{path}: cannot read: {error.strerror or error}') from None


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of the UTF-8 or UTF-16 file `path`."""
    data = read_bytes(path)
    try:
        return [line.strip() for line in data.decode(json.detect_encoding(data)).splitlines()]
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8; save the file as UTF-8') from None


def read_xml(path: Path) -> ElementTree.Element:
    """Return the root element of `path`. A DOCTYPE is rejected, since it can define entities."""
    data = read_bytes(path)
    # An editor that saves as UTF-16 does not update the encoding declaration.
    encoding = 'utf-16' if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None
    parser = ElementTree.XMLParser(target=_NoDoctypeTreeBuilder(), encoding=encoding)
    try:
        return ElementTree.fromstring(data, parser)
    except (ElementTree.ParseError, InputError) as error:
        raise InputError(f'{path}: invalid XML: {error}') from None
    except (ValueError, LookupError):
        name = data.partition(b'?>')[0].decode(errors='replace').partition('encoding')[2]
        raise InputError(f'{path}: unsupported encoding{name}; convert it to UTF-8') from None


class _NoDoctypeTreeBuilder(ElementTree.TreeBuilder):
    def doctype(self, *_: str | None) -> None:
        raise InputError('the XML file has a DOCTYPE, which could define entities; remove it')


def parse_number(value: Any) -> float:
    """Return `value`, a number or numeric string, as a float within the coordinate limit."""
    try:
        if abs(number := float(value)) <= MAX_COORDINATE:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f'expected a number, got {quote_value(value)}')


def parse_size(values: Iterable[str | float | None]) -> tuple[int | None, int | None]:
    """Return an image's (width, height) from two `values`. 0 or a blank means unknown."""
    width, height = (max(int(parse_number(str(v or '').strip() or 0)), 0) or None for v in values)
    return width, height
