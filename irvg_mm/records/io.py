"""Stream records and predictions from and to JSON Lines files."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from irvg_mm.errors import InputError
from irvg_mm.records.schema import JsonObject, Prediction, Record, format_location
from irvg_mm.utils.fileio import (
    OutputFile,
    atomic_write,
    make_checksummed_output,
    write_checksum_file,
)

MAX_LINE_BYTES = 16 * 2**20
MAX_NESTING_DEPTH = 100

_SPREADSHEET_SUFFIX = re.compile(
    r'\.(csv|tsv|tab|xl[st][xmb]?|f?ods|numbers)(\.gz)?$', re.IGNORECASE
)
_OTHER_FORMAT_SUFFIX = re.compile(
    r'\.(parquet|arrow|feather|orc|avro|db|sqlite3?|h5|hdf5|np[yz]|pkl|pickle|pth?|onnx|gz|bz2|xz'
    r'|zst|zip|tar|xml|ya?ml|html?|pdf|jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[bgp]m|hei[cf]|avif'
    r'|svg|mp4)$',
    re.IGNORECASE,
)


def read_records(path: str | Path, *, require_boxes: bool = True) -> Iterator[Record]:
    """Yield the records in `path`, and raise InputError at the first invalid line.

    Unless `require_boxes`, a line without "boxes" gives an unlabeled record.
    """
    return raise_on_error(scan_records(path, require_boxes=require_boxes))


def scan_records(path: str | Path, *, require_boxes: bool = True) -> Iterator[Record | InputError]:
    """Like `read_records`, but yield the error of an invalid line instead of raising it."""
    check_jsonl_input_suffix(path)
    return scan_jsonl(path, partial(Record.from_json, require_boxes=require_boxes))


def write_records(path: str | Path, records: Iterable[Record]) -> int:
    """Write `records` to `path` atomically, and return their count."""
    check_jsonl_output_suffix(path)
    return write_jsonl(path, (record.to_json() for record in records))


def read_predictions(path: str | Path) -> Iterator[Prediction]:
    """Yield the predictions in `path`. Raise InputError if a line is invalid or has an "error"."""
    return raise_on_error(scan_jsonl(path, Prediction.from_json))


def make_predictions_output(path: str | Path) -> OutputFile:
    """Describe the predictions file at `path`, for `validate_output_paths`."""
    return make_checksummed_output(path, 'predict')


def write_predictions(path: str | Path, lines: Iterable[JsonObject]) -> int:
    """Write prediction `lines` to `path` atomically, with a checksum file. Return their count."""
    line_count = write_jsonl(path, lines)
    write_checksum_file(path, 'predict')
    return line_count


def photo_path(record: Record, image_root: str | Path | None = None) -> Path:
    """Resolve `record.image` against `image_root`, by default the directory of `record.source`."""
    root = Path(record.source).parent if image_root is None else Path(image_root)
    return root / record.image


def iter_input_paths(path: str | Path, image_root: str | Path | None = None) -> Iterator[Path]:
    """Yield the records file `path`, then each of its images once. A pipe is not read."""
    yield Path(path)
    seen_images = set()
    for record in scan_records(path, require_boxes=False) if Path(path).is_file() else ():
        if isinstance(record, Record) and record.image not in seen_images:
            seen_images.add(record.image)
            yield photo_path(record, image_root)


def check_jsonl_input_suffix(path: str | Path) -> None:
    """Raise a single InputError, instead of one per row, if `path` has a spreadsheet suffix."""
    if _SPREADSHEET_SUFFIX.search(str(path)):
        raise InputError(f'{path}: records must be JSON Lines; for a CSV, run `irvg convert csv`')


def check_jsonl_output_suffix(path: str | Path) -> None:
    """Raise InputError if the suffix of `path` denotes a format other than JSON Lines."""
    if _SPREADSHEET_SUFFIX.search(str(path)):
        file_type = 'a spreadsheet'
    elif suffix := _OTHER_FORMAT_SUFFIX.search(str(path)):
        file_type = f'a {suffix[0]} file'
    else:
        return
    raise InputError(f'{path}: the output is JSON Lines, not {file_type}; name the file .jsonl')


def write_jsonl(path: str | Path, objects: Iterable[JsonObject]) -> int:
    """Write `objects` to `path` atomically as JSON Lines, and return their count."""
    count = 0
    with atomic_write(path, 'wb') as stream:
        for value in objects:
            # An extra field may contain a lone surrogate, which is written as its JSON escape.
            line = json.dumps(value, ensure_ascii=False).encode('utf-8', 'backslashreplace')
            stream.write(line + b'\n')
            count += 1
    return count


def scan_jsonl[Item](
    path: str | Path, parse: Callable[[object, str, int], Item]
) -> Iterator[Item | InputError]:
    """Yield `parse(value, source, line_number)`, or an InputError, for each non-blank line.

    An unreadable file or a line over `MAX_LINE_BYTES` raises instead, since reading cannot go on.
    """
    source = str(path)
    for line_number, line in _iter_lines(source):
        try:
            # The 'utf-8-sig' codec is much slower.
            if text := line.decode().removeprefix('\ufeff').rstrip():
                yield parse(_decode_json(text, source, line_number), source, line_number)
        except UnicodeDecodeError:
            location = format_location(source, line_number)
            yield InputError('not UTF-8; save the file as UTF-8', location=location)
        except InputError as error:
            yield error


def raise_on_error[Item](items: Iterable[Item | InputError]) -> Iterator[Item]:
    """Yield `items`, and raise the first that is an InputError."""
    for item in items:
        if isinstance(item, InputError):
            raise item
        yield item


def _iter_lines(source: str) -> Iterator[tuple[int, bytes]]:
    try:
        with Path(source).open('rb') as stream:
            lines = iter(partial(stream.readline, MAX_LINE_BYTES + 1), b'')
            for line_number, line in enumerate(lines, 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(
                        f'the line is over {MAX_LINE_BYTES >> 20} MiB; expected JSON Lines, '
                        'one object per line, not one JSON array or document',
                        location=format_location(source, line_number),
                    )
                yield line_number, line
    except OSError as error:
        raise InputError(f'cannot read: {error.strerror or error}', location=source) from None


def _decode_json(text: str, source: str, line_number: int) -> object:
    expected = 'expected JSON Lines, one object per line'
    if text.lstrip().startswith('['):
        reason = f'the line starts a JSON array; {expected} (jq -c ".[]")'
    elif text == '{':
        reason = f'the JSON object spans several lines; {expected} (jq -c .)'
    else:
        try:
            value = json.loads(text)
            # Counting brackets is cheaper, and bounds the depth.
            if text.count('[') + text.count('{') > MAX_NESTING_DEPTH and _is_too_deep(value):
                raise RecursionError
            return value
        except json.JSONDecodeError as error:
            reason = f'invalid JSON at column {error.colno}: {error.msg.removesuffix(" at")}'
            if text[: error.pos].endswith('\r'):
                reason += '; lines must end in LF or CRLF, not in CR alone'
        except RecursionError:
            reason = f'invalid JSON: nested too deeply; the limit is {MAX_NESTING_DEPTH} levels'
        except ValueError:
            reason = 'invalid JSON: a number has too many digits'
    raise InputError(reason, location=format_location(source, line_number))


def _is_too_deep(value: object) -> bool:
    """Return whether `value` exceeds `MAX_NESTING_DEPTH`. Serializers would overflow the stack."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        containers = (item for item in level if isinstance(item, list | dict))
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
    return any(isinstance(item, list | dict) for item in level)
