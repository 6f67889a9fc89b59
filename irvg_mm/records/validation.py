"""Validate records files and their images, collecting all problems in one pass."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from irvg_mm.errors import InputError, InvertedBoxError
from irvg_mm.records.grouping import fingerprint_images, group_by_image
from irvg_mm.records.image_identity import ImageKeyResolver, resolve_image_path
from irvg_mm.records.io import check_jsonl_input_suffix, scan_jsonl
from irvg_mm.records.record_table import RecordTable
from irvg_mm.records.schema import Record
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.text import quote_value

_Size = tuple[int, int]

# As a fraction of the image size. Annotations overshoot by a few pixels, wrong units by far more.
_MAX_BOX_OVERSHOOT = 0.1
# Most xywh boxes are inverted when read as xyxy. Individual mistakes are much rarer than this.
_MIN_INVERTED_FRACTION = 0.2
# By chance, one xyxy box in four is also valid as xywh.
_MIN_XYWH_BOX_COUNT = 10


class ProblemType(Enum):
    """A type of problem. The value is its section title in the report."""

    INVALID_FILE = 'unreadable or empty files'
    INVALID_LINE = 'invalid lines'
    XYWH_FILE = 'files of [x, y, width, height] boxes'
    XYWH_BOX = 'boxes that look like [x, y, width, height]'
    NORMALIZED_BOX = 'boxes in normalized coordinates'
    OUT_OF_BOUNDS_BOX = 'boxes outside the image'
    UNREADABLE_IMAGE = 'missing or unreadable images'
    SIZE_MISMATCH = 'wrong image sizes'
    CONTRADICTION = 'texts both absent and present'
    SHARED_IMAGE = 'images shared between files'
    SUSPECTED_XYWH_FILE = 'files that may contain [x, y, width, height] boxes'
    AMBIGUOUS_TEXT = 'texts with different boxes'
    DUPLICATE = 'duplicates'


# These are uncertain, or occur in the published benchmarks.
_WARNING_TYPES = frozenset(
    {ProblemType.SUSPECTED_XYWH_FILE, ProblemType.AMBIGUOUS_TEXT, ProblemType.DUPLICATE}
)


class Problem(NamedTuple):
    """One problem. `message` starts with its location; `source` and `order` are sort keys."""

    source: str
    order: int
    message: str


@dataclass
class FileStatistics:
    """The counts of one file. `absent_counts` is keyed by false alarm kind, or '' for no kind."""

    present_count: int = 0
    absent_counts: Counter[str] = field(default_factory=Counter)
    invalid_line_count: int = 0
    image_count: int = 0

    def __str__(self) -> str:
        absent_count = self.absent_counts.total()
        kinds = ', '.join(f'{n:,} {kind}' for kind, n in self.absent_counts.most_common(8) if kind)
        return (
            f'{self.present_count + absent_count:,} records on {self.image_count:,} images; '
            f'{self.present_count:,} with a target, {absent_count:,} absent'
            + (f' ({kinds})' if kinds else '')
            + (f'; {self.invalid_line_count:,} invalid lines' if self.invalid_line_count else '')
        )


@dataclass
class ValidationReport:
    """The `statistics` of each file and all `problems`, which are errors or `warning_types`."""

    statistics: dict[str, FileStatistics]
    warning_types: frozenset[ProblemType]
    problems: dict[ProblemType, list[Problem]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_problem(self, problem_type: ProblemType, source: str, order: int, message: str) -> None:
        """Add a `Problem` of `problem_type`."""
        self.problems.setdefault(problem_type, []).append(Problem(source, order, message))

    def get_errors(self) -> list[Problem]:
        """Return the problems that are not warnings, in report order."""
        return list(chain.from_iterable(self._sort_problems(is_warning=False).values()))

    def format_lines(self, limit: int | None = None) -> Iterator[str]:
        """Yield the lines of the report, with at most `limit` problems of each type."""
        for source, statistics in self.statistics.items():
            yield f'{source}: {statistics}'
        totals = []
        for level in ('error', 'warning'):
            sections = self._sort_problems(is_warning=level == 'warning')
            for problem_type, problems in sections.items():
                yield ''
                yield f'{level}: {problem_type.value} ({len(problems):,})'
                yield from (f'  {problem.message}' for problem in problems[:limit])
                if limit is not None and len(problems) > limit:
                    yield f'  and {len(problems) - limit:,} more; --all lists them'
            total = sum(map(len, sections.values()))
            totals.append(f'{total:,} {level}{"" if total == 1 else "s"}')
        yield ''
        yield from self.notes
        yield ', '.join(totals)

    def _sort_problems(self, is_warning: bool) -> dict[ProblemType, list[Problem]]:
        ranks = {source: index for index, source in enumerate(self.statistics)}
        return {
            problem_type: sorted(problems, key=lambda p: (ranks[p.source], p.order))
            for problem_type in ProblemType
            if (problems := self.problems.get(problem_type))
            and (problem_type in self.warning_types) == is_warning
        }


def validate_files(
    paths: Sequence[str | Path],
    image_root: str | Path | None = None,
    *,
    open_images: bool = True,
    allow_shared: bool = False,
) -> ValidationReport:
    """Validate records files, individually and against each other.

    Args:
        paths: The records files, which are treated as splits of one dataset.
        image_root: The root of relative image paths. Defaults to each file's directory.
        open_images: Whether to decode each image, once, and check the records against its size.
        allow_shared: Whether an image that occurs in several files is only a warning.
    """
    if image_root is not None and open_images and not Path(image_root).is_dir():
        raise InputError(f'{image_root}: the image root is not a directory')
    sources = {os.path.realpath(path): str(path) for path in paths}.values()
    warning_types = _WARNING_TYPES | {ProblemType.SHARED_IMAGE} if allow_shared else _WARNING_TYPES
    report = ValidationReport({source: FileStatistics() for source in sources}, warning_types)
    _Validator(report, image_root).check_records(open_images)
    return report


def find_size_error(record: Record, width: int, height: int) -> str | None:
    """Return an error message if `record` states another image size than `width` x `height`."""
    if (record.width or width, record.height or height) == (width, height):
        return None
    return (
        f'the record is for an image of {record.width}x{record.height} pixels, '
        f'but {record.image} is {width}x{height} after EXIF orientation'
    )


def find_box_error(box: Box, width: int | None, height: int | None) -> str | None:
    """Return an error message if the xyxy `box` is normalized or outside an image of known size."""
    x1, y1, x2, y2 = box
    if max(box) <= 1 and not all(float(value).is_integer() for value in box):
        return f'the box {quote_value(box)} looks like fractions of the image; it must be in pixels'
    for low, high, size in ((x1, x2, width), (y1, y2, height)):
        if size and (
            low >= size or high <= 0 or max(-low, high - size) > _MAX_BOX_OVERSHOOT * size
        ):
            return f'the box {quote_value(box)} lies outside the {width}x{height} image'
    return None


class _Validator:
    """Reads the files listed in `report`, and adds their statistics and problems to it."""

    def __init__(self, report: ValidationReport, image_root: str | Path | None) -> None:
        self.report = report
        self.image_root = image_root
        # The boxes of each file that would also be inside their image if read as xywh.
        self.possible_xywh_boxes: dict[str, set[Box]] = defaultdict(set)
        self.sources_with_known_format: set[str] = set()
        records = chain.from_iterable(map(self._scan_file, report.statistics))
        self.table = RecordTable(records, image_root, resolve_image_path)

    def check_records(self, open_images: bool) -> None:
        image_count = self.table.num_images
        fingerprints = fingerprint_images(self.table, self.image_root) if open_images else []
        resolve_key, indices_by_key = ImageKeyResolver(), defaultdict[str, list[int]](list)
        # Duplicate files are checked separately, since one may have lost its EXIF orientation.
        for image_id, fingerprint in zip_longest(range(image_count), fingerprints):
            indices = self.table.get_record_indices(image_id)
            records = [self.table[index] for index in indices]
            if isinstance(fingerprint, InputError):
                self._add_record_problem(ProblemType.UNREADABLE_IMAGE, records[0], str(fingerprint))
                fingerprint = None
            self._check_geometry(records, fingerprint.size if fingerprint else None)
            indices_by_key[resolve_key(records[0], self.image_root)] += indices
        for indices in indices_by_key.values():
            records = [self.table[index] for index in sorted(indices)]
            self._check_texts(records)
            for source in {record.source for record in records}:
                self.report.statistics[source].image_count += 1
        if len(self.report.statistics) > 1:
            for indices in group_by_image(self.table, None, self.image_root, fingerprints):
                self._check_shared_group(indices)
        self._check_xywh_files()
        unreadable_count = len(self.report.problems.get(ProblemType.UNREADABLE_IMAGE, ()))
        if not open_images:
            self.report.notes.append('The images were not opened.')
        elif 0 < unreadable_count == image_count:
            self.report.notes.append('No image could be read: pass --image-root or --no-photos.')

    def _add_record_problem(self, problem_type: ProblemType, record: Record, reason: str) -> None:
        message = f'{record.location}: {reason}'
        self.report.add_problem(problem_type, record.source, record.line, message)

    def _add_file_problem(self, problem_type: ProblemType, source: str, reason: str) -> None:
        self.report.add_problem(problem_type, source, 0, f'{source}: {reason}')

    def _scan_file(self, source: str) -> Iterator[Record]:
        counts, inverted_count = self.report.statistics[source], 0
        try:
            check_jsonl_input_suffix(source)
            for index, item in enumerate(scan_jsonl(source, _parse_record_leniently)):
                record, error = (None, item) if isinstance(item, InputError) else item
                if error is not None:
                    is_inverted = isinstance(error, InvertedBoxError)
                    problem_type = ProblemType.XYWH_BOX if is_inverted else ProblemType.INVALID_LINE
                    self.report.add_problem(problem_type, source, index, str(error))
                    inverted_count += is_inverted
                    counts.invalid_line_count += 1
                elif record and record.boxes:
                    counts.present_count += 1
                elif record:
                    counts.absent_counts[record.kind or ''] += 1
                if record:
                    yield record
        except InputError as file_error:
            self.report.add_problem(ProblemType.INVALID_FILE, source, 0, str(file_error))
            return
        if not (counts.present_count or counts.absent_counts or counts.invalid_line_count):
            self._add_file_problem(ProblemType.INVALID_FILE, source, 'there are no records')
        total = inverted_count + counts.present_count
        if 1 < inverted_count < total and inverted_count >= _MIN_INVERTED_FRACTION * total:
            reason = (
                f'{inverted_count:,} of {total:,} records have an inverted box, so the other boxes '
                'are probably [x, y, width, height] too; convert them all to [x1, y1, x2, y2]'
            )
            self._add_file_problem(ProblemType.XYWH_FILE, source, reason)
        if inverted_count:
            self.sources_with_known_format.add(source)

    def _check_geometry(self, records: list[Record], image_size: _Size | None) -> None:
        """Check the sizes and boxes of one image's `records`."""
        reference = next((r for r in records if r.width and r.height), records[0])
        for record in records:
            width, height = record.width, record.height
            if image_size:
                if reason := find_size_error(record, *image_size):
                    self._add_record_problem(ProblemType.SIZE_MISMATCH, record, reason)
                # Check boxes against the stated size, so that a mismatch is reported only once.
                width, height = width or image_size[0], height or image_size[1]
            elif width and height and (width, height) != (reference.width, reference.height):
                reason = (
                    f'the image is {width}x{height} here, '
                    f'but {reference.width}x{reference.height} at {reference.location}'
                )
                self._add_record_problem(ProblemType.SIZE_MISMATCH, record, reason)
            for box in record.boxes or ():
                self._check_box(record, box, width, height)

    def _check_box(self, record: Record, box: Box, width: int | None, height: int | None) -> None:
        if reason := find_box_error(box, None, None):
            self._add_record_problem(ProblemType.NORMALIZED_BOX, record, reason)
        elif reason := find_box_error(box, width, height):
            self._add_record_problem(ProblemType.OUT_OF_BOUNDS_BOX, record, reason)
        elif width and height and record.source not in self.sources_with_known_format:
            if box[0] + box[2] <= width + 1 and box[1] + box[3] <= height + 1:
                self.possible_xywh_boxes[record.source].add(box)
            else:
                self.sources_with_known_format.add(record.source)

    def _check_xywh_files(self) -> None:
        for source, boxes in self.possible_xywh_boxes.items():
            if source not in self.sources_with_known_format and len(boxes) >= _MIN_XYWH_BOX_COUNT:
                reason = (
                    'every box has its center in the top-left quadrant of the image, '
                    'as [x, y, width, height] boxes do when read as [x1, y1, x2, y2]'
                )
                self._add_file_problem(ProblemType.SUSPECTED_XYWH_FILE, source, reason)

    def _check_texts(self, records: list[Record]) -> None:
        """Find duplicate, contradictory and ambiguous texts among one image's `records`."""
        first_by_presence: dict[tuple[str, bool], Record] = {}
        first_by_boxes: dict[tuple[str, str, frozenset[Box]], Record] = {}
        for record in records:
            if record.boxes is None:
                continue
            text = ' '.join(unicodedata.normalize('NFC', record.text).casefold().split())
            text, quoted, boxes = (
                text.rstrip('. '),
                quote_value(record.text),
                frozenset(record.boxes),
            )
            original = first_by_boxes.setdefault((record.source, text, boxes), record)
            first = first_by_presence.setdefault((text, bool(boxes)), record)
            if original is not record:
                reason = f'{quoted} repeats {original.location}'
                self._add_record_problem(ProblemType.DUPLICATE, record, reason)
            elif opposite := first_by_presence.get((text, not boxes)):
                label, other_label = ('present', 'absent') if boxes else ('absent', 'present')
                reason = f'{quoted} is {label} here, but {other_label} at {opposite.location}'
                self._add_record_problem(ProblemType.CONTRADICTION, record, reason)
            elif frozenset(first.boxes or ()) != boxes:
                reason = f'{quoted} has another box at {first.location}'
                self._add_record_problem(ProblemType.AMBIGUOUS_TEXT, record, reason)

    def _check_shared_group(self, indices: list[int]) -> None:
        """Report each file after the first that has a record of the group at `indices`."""
        first, root = self.table[indices[0]], self.image_root
        reported_sources = {first.source}
        for record in map(self.table.__getitem__, indices):
            if record.source not in reported_sources:
                reported_sources.add(record.source)
                reason = f'{record.image} is also in {first.location}'
                if resolve_image_path(record, root) != resolve_image_path(first, root):
                    reason += f', as {first.image}: a copy, a variant or a frame of the same video'
                self._add_record_problem(ProblemType.SHARED_IMAGE, record, reason)


def _parse_record_leniently(
    value: object, source: str, line: int
) -> tuple[Record | None, InputError | None]:
    """Return (record, error). Invalid boxes give an unlabeled record, so its image is checked."""
    try:
        return Record.from_json(value, source, line), None
    except InputError as error:
        if isinstance(value, dict):
            fields = {key: item for key, item in value.items() if key.strip().lower() != 'boxes'}
            with suppress(InputError):
                return Record.from_json(fields, source, line, require_boxes=False), error
        return None, error
