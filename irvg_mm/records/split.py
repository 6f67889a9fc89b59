"""Split records into train, calibration and test sets that share no image."""

import logging
import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from irvg_mm.errors import InputError
from irvg_mm.records.image_identity import ImageKeyResolver
from irvg_mm.records.io import read_records, write_records
from irvg_mm.records.record_table import RecordTable, make_path_rebaser
from irvg_mm.utils.fileio import write_checksum_file, write_directory_atomically
from irvg_mm.utils.text import escape_unprintable, quote_value

SPLIT_NAMES = ('train', 'calibration', 'test')
SPLIT_FILE_NAMES = tuple(f'{name}.jsonl' for name in SPLIT_NAMES)
DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)

_RELATIVE_TOLERANCE = 0.15  # A split of 10% may get 8.5% to 11.5% of the records.
_MAX_SHUFFLES = 100
_MAX_SHUFFLED_GROUPS = 1_000_000  # Over all shuffles, which bounds the run time for large files

_Group = list[int]


class SplitSummary(NamedTuple):
    """The path and counts of one written split. `absent_count` counts records without a target."""

    path: Path
    record_count: int
    absent_count: int
    image_count: int


def split_file(
    source: str | Path,
    output_directory: str | Path,
    *,
    fractions: Sequence[float] = DEFAULT_FRACTIONS,
    group_key: str | None = None,
    seed: int = 0,
    image_root: str | Path | None = None,
) -> list[SplitSummary]:
    """Write a JSON Lines file for each of `SPLIT_NAMES`, or none if an error occurs.

    Args:
        source: The records file. Each split keeps its record order.
        output_directory: Where to write the splits. Relative image paths are rebased to it.
        fractions: The desired fraction of the records in each split, summing to 1 or 100.
        group_key: A record key. Records with the same value stay in the same split.
        seed: The random seed.
        image_root: The root of relative image paths, which are then written unchanged. Defaults to
            the directory of `source`.
    """
    from irvg_mm.records.grouping import fingerprint_images, group_by_image  # Slow to import

    fractions = _normalize_fractions(fractions)
    if image_root is not None and not Path(image_root).is_dir():
        raise InputError(f'{image_root}: the image root is not a directory')
    table = RecordTable(read_records(source), image_root, ImageKeyResolver())
    fingerprints = fingerprint_images(table, image_root)
    groups = group_by_image(table, group_key, image_root, fingerprints)
    if len(groups) < len(SPLIT_NAMES):
        unit = 'distinct images' if group_key is None else f'disjoint "{group_key}" groups'
        raise InputError(
            f'{source}: three splits need at least 3 {unit}, got {len(groups)} '
            '(copies of an image, and frames with the same "video", count as one)'
        )
    splits = _assign_splits(groups, fractions, random.Random(f'split {seed}'))
    paths = [Path(output_directory, name) for name in SPLIT_FILE_NAMES]
    rebase_path = make_path_rebaser(table, paths[0]) if image_root is None else lambda r: r
    summaries = []
    with write_directory_atomically(
        output_directory, SPLIT_FILE_NAMES, allow_other_files=True
    ) as staging:
        for path, indices in zip(paths, splits, strict=True):
            write_records(staging / path.name, (rebase_path(table[index]) for index in indices))
            write_checksum_file(staging / path.name, 'split')
            absent_count = sum(not table[index].boxes for index in indices)
            image_count = len({table.image_ids[index] for index in indices})
            summaries.append(SplitSummary(path, len(indices), absent_count, image_count))
    if errors := [item for item in fingerprints if isinstance(item, InputError)]:
        logging.getLogger(__name__).warning(
            f'{len(errors):,} of {table.num_images:,} images could not be read, so their copies '
            f'may be in different splits; check --image-root ({escape_unprintable(str(errors[0]))})'
        )
    return summaries


def _normalize_fractions(fractions: Sequence[float]) -> list[float]:
    total = sum(fractions)
    is_valid_total = any(math.isclose(total, expected, rel_tol=0.011) for expected in (1, 100))
    if len(fractions) != len(SPLIT_NAMES) or not is_valid_total or min(fractions) <= 0:
        raise InputError(
            f'the fractions are {quote_value(fractions)}; '
            'expected three positive numbers that sum to 1 or 100'
        )
    return [fraction / total for fraction in fractions]


def _assign_splits(
    groups: list[_Group], fractions: Sequence[float], rng: random.Random
) -> list[list[int]]:
    """Return each split's record indices, from the first shuffle within tolerance or the best.

    Retries matter with few groups, where one large group can double or halve a small split.
    """
    record_count = sum(map(len, groups))
    min_error = math.inf
    best_splits: list[list[_Group]] = []
    for _ in range(min(_MAX_SHUFFLES, 1 + _MAX_SHUFFLED_GROUPS // len(groups))):
        rng.shuffle(groups)
        splits = _partition_groups(groups, fractions)
        error = max(
            abs(sum(map(len, split)) / record_count / fraction - 1)
            for split, fraction in zip(splits, fractions, strict=True)
        )
        if error < min_error:
            min_error, best_splits = error, splits
        if error <= _RELATIVE_TOLERANCE:
            break
    return [sorted(index for group in split for index in group) for split in best_splits]


def _partition_groups(groups: list[_Group], fractions: Sequence[float]) -> list[list[_Group]]:
    """Slice `groups` into non-empty splits, assigning each by the offset of its middle record."""
    ends = list(accumulate(map(len, groups)))
    midpoints = [end - len(group) / 2 for end, group in zip(ends, groups, strict=True)]
    boundaries = [0]
    for split_number, cumulative_fraction in enumerate(accumulate(fractions), 1):
        boundary = bisect_left(midpoints, cumulative_fraction * ends[-1])
        max_boundary = len(groups) - (len(fractions) - split_number)
        boundaries.append(min(max(boundary, boundaries[-1] + 1), max_boundary))
    return [groups[start:stop] for start, stop in pairwise(boundaries)]
