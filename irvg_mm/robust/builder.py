"""Build a robust set from a records file, including the paper's test sets (section 4.1)."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from irvg_mm.converters.splits import PUBLISHED_SIZES
from irvg_mm.errors import InputError
from irvg_mm.language.editing import edits
from irvg_mm.language.expression_index import normalize_text
from irvg_mm.records import Record, read_records, write_records
from irvg_mm.records.record_table import RecordTable, make_path_rebaser
from irvg_mm.robust.generator import BOX_GENERATED_REASON, FalseAlarmGenerator
from irvg_mm.robust.review import export_review, import_review
from irvg_mm.utils.fileio import write_path_atomically

#: The kind of an edit is random, so a rare kind needs several attempts to appear.
_EDIT_ATTEMPTS_PER_RECORD = 4
#: A benchmark's review file has extra rows, so that a third can be rejected.
_REVIEW_OVERSAMPLING = 1.5
_REFCOCOG_SIZES, _REFERIT_SIZES = PUBLISHED_SIZES['refcocog-umd'], PUBLISHED_SIZES['referit']


class Benchmark(NamedTuple):
    """`num_positives` of the `split_size` records of a test `split`, plus `num_false_alarms`."""

    name: str
    split: str
    split_size: int
    num_positives: int
    num_false_alarms: int


BENCHMARKS = {
    'refcocog-f': Benchmark(
        'RefCOCOg_F', "RefCOCOg's UMD test split", _REFCOCOG_SIZES['test'], 9_602, 2_000
    ),
    'referit-f': Benchmark(
        'ReferItGame_F', "ReferItGame's test split", _REFERIT_SIZES['test'], 9_000, 1_000
    ),
}


@dataclass(frozen=True, kw_only=True)
class RobustSetOptions:
    """The flags of `irvg robust`. With `reviewed`, false alarms are read instead of generated."""

    records: str | Path
    mode: str = 'edit'
    seed: int = 0
    instances: str | Path | None = None
    reviewed: str | Path | None = None
    benchmark: Benchmark | None = None
    made_only: bool = False
    output: str | Path | None = None
    export_review: str | Path | None = None


def build_robust_set(options: RobustSetOptions) -> list[str]:
    """Write either all outputs of `options` or none, and return the lines of a summary."""
    table = RecordTable(read_records(options.records))
    if not len(table):
        raise InputError(f'{options.records}: there are no records')
    benchmark, seed = options.benchmark, options.seed
    indices = _sample_benchmark_indices(benchmark, table, seed) if benchmark else range(len(table))
    summary: list[str] = []
    false_alarms: Iterable[Record]
    if options.reviewed:
        false_alarms, num_rejected = review = import_review(options.reviewed, table)
        summary.append(
            f'{options.reviewed}: {len(review.accepted):,} rows kept, {num_rejected:,} rejected'
        )
    else:
        false_alarms = _generate_false_alarms(options, table, indices, summary)
    review_rows = false_alarms
    if benchmark:
        required = benchmark.num_false_alarms
        review_rows = sample_balanced(false_alarms, round(_REVIEW_OVERSAMPLING * required), seed)
        false_alarms = sample_balanced(false_alarms, required, seed)
        if len(false_alarms) < required:
            raise InputError(
                f'{options.reviewed or options.records}: found {len(false_alarms):,} distinct '
                f'false alarms (at most one per record), but {benchmark.name} needs {required:,}'
            )
    with ExitStack() as stack:
        # The review file replaces its destination only after the records are written.
        if options.export_review:
            temporary_path = stack.enter_context(write_path_atomically(options.export_review))
            row_count = export_review(temporary_path, review_rows)
            summary.append(
                f'{options.export_review}: {row_count:,} false alarms; '
                'put x under "reject" or correct "text", then pass the file to --reviewed'
            )
        if options.output:
            indices = [] if options.made_only else indices
            records = chain((table[index] for index in indices), false_alarms)
            rebase_path = make_path_rebaser(table, options.output)
            count = write_records(options.output, map(rebase_path, records))
            summary.append(
                f'{options.output}: {len(indices):,} records of the input and '
                f'{count - len(indices):,} false alarms{_format_kind_counts(false_alarms)}'
            )
    return summary + (_format_caveats(options, benchmark, len(table)) if benchmark else [])


def sample_balanced(candidates: Iterable[Record], count: int, seed: int) -> list[Record]:
    """Sample up to `count` of `candidates`, round-robin over kinds, and sort them by source line.

    Each source record gives at most one, and no image gets the same text twice. With the same
    `seed`, a smaller `count` gives a subset.
    """
    pools_by_kind: dict[str | None, list[Record]] = {}
    for record in candidates:
        pools_by_kind.setdefault(record.kind, []).append(record)
    rng = random.Random(f'false alarms {seed}')
    for pool in pools_by_kind.values():
        rng.shuffle(pool)
    pools = sorted(pools_by_kind.values(), key=len)
    records_by_line: dict[int, Record] = {}
    used_keys = set()
    while any(pools) and len(records_by_line) < count:
        for pool in pools:
            while pool and len(records_by_line) < count:
                record = pool.pop()
                key = (record.image, normalize_text(record.text))
                if record.line not in records_by_line and key not in used_keys:
                    records_by_line[record.line] = record
                    used_keys.add(key)
                    break
    return [records_by_line[line] for line in sorted(records_by_line)]


def _sample_benchmark_indices(benchmark: Benchmark, table: RecordTable, seed: int) -> list[int]:
    """Check that `table` can be the benchmark's test split, and sample its positives."""
    count, source, required = len(table), table[0].source, benchmark.num_positives
    for record in table:
        if len(record.boxes or ()) != 1:
            raise InputError(
                f'{record.location}: the record has {len(record.boxes or ())} boxes; '
                f'{benchmark.name} is built from {benchmark.split}, where each has one'
            )
    is_subsampled = required < benchmark.split_size
    if count < required or (count > required and not is_subsampled):
        raise InputError(
            f'{source}: found {count:,} records, but {benchmark.name} takes '
            f'{required:,} of the {benchmark.split_size:,} in {benchmark.split}'
        )
    if count in (_REFERIT_SIZES['train'], _REFERIT_SIZES['train'] + _REFERIT_SIZES['val']):
        raise InputError(
            f"{source}: {count:,} records is the size of ReferItGame's training data, "
            f'but {benchmark.name} is built from its test split'
        )
    return sorted(random.Random(f'targets {seed}').sample(range(count), required))


def _generate_false_alarms(
    options: RobustSetOptions, table: RecordTable, indices: Sequence[int], summary: list[str]
) -> Iterable[Record]:
    """Generate false alarms, for a benchmark only from `indices`, and append to `summary`."""
    generator = FalseAlarmGenerator(table, options.instances)
    targets = [index for index, record in enumerate(table) if record.boxes]
    if num_skipped := sum(map(generator.is_box_generated, targets)):
        if num_skipped == len(targets):
            raise InputError(
                f'{options.records}: no false alarm can be added: every target is in an image with '
                f'records {BOX_GENERATED_REASON}; irvg convert coco has already written those'
            )
        summary.append(
            f'Skipped {num_skipped:,} targets in images with records {BOX_GENERATED_REASON}.'
        )
    if options.instances:
        summary.append(
            f'{options.instances}: labels for {generator.num_labeled_images:,} of '
            f'{table.num_images:,} images'
        )
    elif options.mode == 'swap':
        summary.append('Without --instances, some swapped texts will be true of their new image.')
    if options.benchmark:
        return [edit for i in indices for edit in _sample_edit_per_kind(generator, i, options.seed)]
    false_alarms = RecordTable(generator.sample_each(targets, options.mode, options.seed))
    if count := len(false_alarms):
        summary.append(f'Generated a false alarm for {count:,} of {len(targets):,} targets.')
        return false_alarms
    if not targets:
        reason = 'no record has a target'
    elif options.mode != 'edit':
        reason = 'no other image has an eligible expression'
    elif not any(edits(table[index].text) for index in targets):
        reason = 'no expression allows an edit; edits need English texts'
    else:
        reason = 'every edit may be true of its image'
        if options.output and not (options.made_only or options.export_review):
            summary.append(f'No false alarm could be generated: {reason}.')
            return false_alarms
    raise InputError(f'{options.records}: no false alarm could be generated: {reason}')


def _sample_edit_per_kind(
    generator: FalseAlarmGenerator, index: int, seed: int
) -> Iterator[Record]:
    edits_by_kind: dict[str | None, Record] = {}
    for attempt in range(_EDIT_ATTEMPTS_PER_RECORD):
        edit = next(generator.sample_each([index], 'edit', seed, attempt), None)
        if edit is None:
            break
        edits_by_kind.setdefault(edit.kind, edit)
    yield from edits_by_kind.values()


def _format_kind_counts(false_alarms: Iterable[Record]) -> str:
    counts = Counter(record.kind for record in false_alarms)
    text = ', '.join(f'{count:,} {kind}' for kind, count in counts.most_common())
    return text and f' ({text})'


def _format_caveats(options: RobustSetOptions, benchmark: Benchmark, num_records: int) -> list[str]:
    origin = 'generated and then reviewed' if options.reviewed else 'generated'
    lines = [
        f"These false alarms are {origin}. Those of the authors' {benchmark.name} were edited by "
        "hand, so scores on this set are not comparable with the paper's."
    ]
    if num_records != benchmark.split_size:
        lines.append(
            f'{options.records} has {num_records:,} records, but the paper gives '
            f'{benchmark.split_size:,} for {benchmark.split}: check that it is that split.'
        )
    return lines
