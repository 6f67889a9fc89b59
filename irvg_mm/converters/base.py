"""The result type of all converters, and the function that writes it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from irvg_mm.converters.splits import PUBLISHED_SIZES
from irvg_mm.errors import InputError
from irvg_mm.records import Record, write_records
from irvg_mm.utils.boxes import Box, convert_xywh_to_xyxy
from irvg_mm.utils.text import is_blank, quote_value

_MAX_EXAMPLES = 3
INVERTED_BOX = 'inverted box'
# With more inverted boxes than both limits allow, the source uses another box format.
_MAX_INVERTED_COUNT = 3
_MAX_INVERTED_PERCENT = 2


class SkippedItem(NamedTuple):
    """A part of the source that produces no record: a file, or a text or category of an image."""

    reason: str
    file_name: object
    label: object = None


Row = Record | SkippedItem


@dataclass
class ConversionSummary:
    """What a conversion wrote and skipped. `notes` are additional messages for the user."""

    record_count: int = 0
    absent_count: int = 0
    multi_target_count: int = 0
    images: set[str] = field(default_factory=set)
    skip_counts: Counter[str] = field(default_factory=Counter)
    skip_examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def add_record(self, record: Record) -> None:
        """Count `record` as written."""
        self.record_count += 1
        self.absent_count += not record.boxes
        self.multi_target_count += len(record.boxes or ()) > 1
        self.images.add(record.image)

    def add_skipped(self, reason: str, file_name: object, label: object = None) -> None:
        """Count one skipped item under `reason`. Every omission is reported through this method."""
        self.skip_counts[reason] += 1
        examples = self.skip_examples[reason]
        if len(examples) < _MAX_EXAMPLES:
            prefix = '' if label is None else f'{quote_value(label)} on '
            if (example := prefix + quote_value(file_name)) not in examples:
                examples.append(example)

    def format_skipped(self) -> list[str]:
        """Return one line per skip reason, most frequent first."""
        return [
            f'skipped {count:,} ({reason}), such as {", ".join(self.skip_examples[reason])}'
            for reason, count in self.skip_counts.most_common()
        ]

    def format_counts(self, output: Path, benchmark: tuple[str, str] | None) -> str:
        """Return the counts of `output` as text, compared with the size of `benchmark` if known."""
        lines = [f'wrote {self.record_count:,} records on {len(self.images):,} images to {output}']
        if self.absent_count:
            lines.append(f'{self.absent_count:,} with an absent target')
        if self.multi_target_count:
            lines.append(f'{self.multi_target_count:,} with several targets')
        lines += self.format_skipped() or ['skipped none']
        dataset, split = benchmark or ('', '')
        if size := PUBLISHED_SIZES.get(dataset, {}).get(split):
            comparison = 'same'
            if excess := self.record_count - size:
                comparison = f'this file has {abs(excess):,} {"more" if excess > 0 else "fewer"}'
            lines.append(f'published size of {dataset} {split}: {size:,}; {comparison}')
        return '\n'.join(lines)


@dataclass
class Conversion:
    """The lazily evaluated result of a converter.

    Attributes:
        rows: The records and skipped items. A converter writes no file before they are iterated.
        benchmark: The (dataset, split) whose published size applies, if known.
        inputs: The files that are read besides the source.
        rollback: Removes the files that iterating `rows` created. It is called after a failure.
        summary: Complete once `write_conversion` returns.
    """

    rows: Iterable[Row]
    benchmark: tuple[str, str] | None = None
    inputs: Sequence[Path] = ()
    rollback: Callable[[], None] | None = None
    summary: ConversionSummary = field(default_factory=ConversionSummary)


def write_conversion(conversion: Conversion, source: Path, output: Path) -> None:
    """Write the records of `conversion` to `output` atomically, and fill in its summary.

    Raises:
        InputError: `source` has no valid record, or too many inverted boxes.
    """
    summary = conversion.summary

    def iter_records() -> Iterator[Record]:
        for row in conversion.rows:
            if isinstance(row, SkippedItem):
                summary.add_skipped(*row)
            else:
                summary.add_record(row)
                yield row
        limit = max(_MAX_INVERTED_COUNT, summary.record_count * _MAX_INVERTED_PERCENT // 100)
        if (inverted_count := summary.skip_counts[INVERTED_BOX]) > limit:
            raise InputError(
                f'{source}: {inverted_count:,} boxes are inverted; this format or dataset uses '
                '[x1, y1, x2, y2], but the file may have [x, y, width, height]'
            )
        if not summary.record_count:
            reasons = '; '.join(summary.format_skipped()) or 'the source contains no expressions'
            raise InputError(f'{source}: nothing was converted: {reasons}')

    try:
        write_records(output, iter_records())
    except BaseException:
        if conversion.rollback:
            conversion.rollback()
        raise


def make_row(
    image: object,
    text: object,
    boxes: Sequence[Sequence[float]],
    width: object = None,
    height: object = None,
) -> Row:
    """Validate the fields of one expression, whose `boxes` are xyxy in pixels.

    Returns:
        A record, or a `SkippedItem` for the defects that public benchmarks are known to have:
        an empty text, an inverted box or a box without area. Other defects raise `InputError`.
    """
    if text is None or (isinstance(text, str) and is_blank(text)):
        return SkippedItem('empty text', image)
    for x1, y1, x2, y2 in map(_validate_box, boxes):
        if x2 < x1 or y2 < y1:
            return SkippedItem(INVERTED_BOX, image, text)
        if x2 == x1 or y2 == y1:
            return SkippedItem('box without area', image, text)
    fields = {'image': image, 'text': text, 'boxes': boxes, 'width': width, 'height': height}
    try:
        return Record.from_json(fields)
    except InputError as error:
        raise InputError(error.reason) from None  # The caller adds the location in the source.


def parse_xywh_box(box: Sequence[float]) -> Box:
    """Validate an xywh `box` from a source file, and return it as xyxy."""
    return convert_xywh_to_xyxy(*_validate_box(box))


def _validate_box(box: Sequence[float]) -> Sequence[float]:
    try:
        if len(box) == 4 and all(map(math.isfinite, box)):
            return box
    except (TypeError, OverflowError):
        pass
    raise InputError(f'a box must be four finite numbers, without quotes, got {quote_value(box)}')
