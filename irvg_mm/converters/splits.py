"""Split names, the published sizes of benchmark splits, and the `--split` flag."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from irvg_mm.errors import InputError
from irvg_mm.utils.text import quote_value

# Expression counts from the IR-VG paper. RefCOCOg's train count is its total minus the other two.
# RefCOCOg's val count and Flickr30k's counts are those of TransVG's files.
PUBLISHED_SIZES = {
    'refcoco': {'train': 120_624, 'val': 10_834, 'testA': 5_657, 'testB': 5_095},
    'refcoco+': {'train': 120_191, 'val': 10_758, 'testA': 5_726, 'testB': 4_889},
    'refcocog-umd': {'train': 80_512, 'val': 4_896, 'test': 9_602},
    'referit': {'train': 54_127, 'val': 5_842, 'test': 60_103},
    'flickr30k': {'val': 14_433, 'test': 14_481},
}
DEFAULT_SPLIT = 'default'

_STANDARD_SPLITS = ('train', 'val', 'test', 'testa', 'testb')
_SPLIT_ALIASES = {'valid': 'val', 'validation': 'val', 'training': 'train', 'testing': 'test'}
_SPLIT_DIRECTORY = re.compile(
    r'(?:obj_)?(train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?)(?:[-_]?\d+|_data)?', re.I
)


def parse_split_name(directory_name: str) -> str | None:
    """Return the split in a `directory_name` such as 'train2017' or 'obj_valid_data', if any."""
    match = _SPLIT_DIRECTORY.fullmatch(directory_name)
    return match[1].lower() if match else None


def infer_directory_split(directory: Path, root: Path) -> str:
    """Return the first split that a component of `directory` below `root` is named after."""
    parts = directory.relative_to(root).parts if directory.is_relative_to(root) else ()
    return next(filter(None, map(parse_split_name, parts)), DEFAULT_SPLIT)


def select_benchmark_split(
    available_splits: Iterable[str], split: str | None, source: Path, output: Path
) -> tuple[str, set[str]]:
    """Resolve `--split` for a benchmark.

    Args:
        available_splits: The split names in `source`, possibly repeated.
        split: The requested split. The default is the stem of `output`, or else the only split.
        source: The converted path, for error messages.
        output: The output file.

    Returns:
        The name of the selected split, and the available splits that it includes.
    """
    available = sorted(set(available_splits))
    if not available:
        raise InputError(f'{source}: nothing was converted: the source contains no expressions')
    if split is None:
        if any(_matches_benchmark_split(name, output.stem) for name in available):
            split = output.stem
        elif len(available) > 1:
            raise InputError(
                f'{source}: the source contains several splits; {_format_choices(available)}'
            )
        else:
            split = available[0]
            if output.stem.lower() in _STANDARD_SPLITS and split.lower() in _STANDARD_SPLITS:
                raise InputError(
                    f'{source}: the source contains the split {split}, but the output is named '
                    f'{output.name}; rename it, or pass --split {split}'
                )
    selected = _select_splits(available, [split], _matches_benchmark_split, source)
    return {name.lower(): name for name in available}.get(split.lower(), split.lower()), selected


def filter_images_by_split[Image](
    images: Sequence[tuple[Image, Collection[str]]],
    split: str | None,
    source: Path,
    notes: list[str],
) -> list[Image]:
    """Resolve `--split` for a detection dataset, and return the images of the selected splits.

    Args:
        images: Each image with the names of the splits that contain it.
        split: Comma-separated split names, or 'all'. The default is all but the test splits.
        source: The converted path, for error messages.
        notes: Receives a message if any image is excluded.
    """
    requested = [name for name in (split or '').split(',') if name.strip()]
    if not images or 'all' in map(_normalize_split_name, requested):
        return [image for image, _ in images]
    sizes = Counter(name for _, splits in images for name in splits)
    if requested:
        included, excluded = _select_splits(sizes, requested, _matches_split_alias, source), set()
    else:
        excluded = {name for name in sizes if _normalize_split_name(name).startswith('test')}
        included = sizes.keys() - excluded
    candidates = [pair for pair in images if not included or not included.isdisjoint(pair[1])]
    selected = [image for image, splits in candidates if excluded.isdisjoint(splits)]
    if not selected:
        if not included:
            raise InputError(f'{source}: the source contains only a test split; pass --split all')
        selected = [image for image, _ in candidates]  # The test split duplicates the others.
    if len(selected) < len(images):
        note = (
            f'selected {len(selected):,} of {len(images):,} images, from '
            f'{", ".join(sorted(included)) or "no split"}; --split accepts '
            + ', '.join(f'{name} ({size:,})' for name, size in sorted(sizes.items()))
        )
        unlisted_count = sum(not splits for _, splits in images)
        notes.append(f'{note}; {unlisted_count:,} are in no split' if unlisted_count else note)
    return selected


def _select_splits(
    available: Collection[str],
    requested: Iterable[str],
    is_match: Callable[[str, str], bool],
    source: Path,
) -> set[str]:
    """Return the `available` splits that match a `requested` name. Each name must match one."""
    selected = set()
    for request in requested:
        if not (matches := {name for name in available if is_match(name, request)}):
            raise InputError(
                f'{source}: there is no split {quote_value(request)}; {_format_choices(available)}'
            )
        selected |= matches
    return selected


def _matches_benchmark_split(name: str, request: str) -> bool:
    name, request = name.lower(), request.lower()
    if request in ('all', name):
        return True
    # As in the refer toolkit, 'test' includes every test split, and 'testA' includes 'testAB'.
    is_test = name.startswith('test') and request in ('test', 'testa', 'testb', 'testc')
    return is_test and request.removeprefix('test') in name.removeprefix('test')


def _matches_split_alias(name: str, request: str) -> bool:
    return _normalize_split_name(name) == _normalize_split_name(request)


def _normalize_split_name(name: str) -> str:
    name = name.strip().lower()
    return _SPLIT_ALIASES.get(name, name)


def _format_choices(available: Iterable[str]) -> str:
    return f'--split accepts {", ".join([*sorted(available), "all"])}'
