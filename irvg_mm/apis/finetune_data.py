"""Prepares records for fine-tuning: validation, class discovery and a stratified split."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image

from irvg_mm.errors import InputError
from irvg_mm.language.class_names import build_class_records, find_classes, get_annotated_classes
from irvg_mm.records import Record, photo_path, read_records
from irvg_mm.records.grouping import group_by_image
from irvg_mm.records.image_identity import ImageKeyResolver
from irvg_mm.records.record_table import RecordTable
from irvg_mm.records.split import SPLIT_NAMES
from irvg_mm.records.validation import validate_files

_MIN_GROUPS = 20
_MAX_CLASSES = 500
# The size of each of the calibration and test splits, in groups of images.
_HOLDOUT_DIVISOR = 10
_MIN_HOLDOUT_SIZE = 4
_MAX_HOLDOUT_SIZE = 100
_NUM_CANDIDATE_SPLITS = 200

ImageRecords = list[Record]  # all records of one image
_Group = list[ImageRecords]  # images that must be in the same split


class FinetuneData(NamedTuple):
    """The result of `prepare_data`.

    Attributes:
        classes: The class names, sorted.
        splits: The images of each split in `SPLIT_NAMES`. Their paths are as in the records.
        image_counts: Per class, the number of training images with a box of it.
        box_sizes: Per class, sqrt(box area / image area) of each training box.
    """

    classes: list[str]
    splits: dict[str, list[ImageRecords]]
    image_counts: Counter[str]
    box_sizes: dict[str, list[float]]


def prepare_data(
    files: Sequence[str | Path],
    image_root: str | Path | None = None,
    group_key: str | None = None,
    seed: int = 0,
) -> FinetuneData:
    """Validate the records `files`, find their classes and split them.

    The arguments are those of `finetune`.
    """
    source = ', '.join(map(str, files))
    if errors := validate_files(files, image_root, allow_shared=True).get_errors():
        suffix = f' (and {len(errors) - 1:,} more, which `irvg check` lists)' if errors[1:] else ''
        raise InputError(errors[0].message + suffix)
    groups = _read_groups(files, image_root, group_key)
    if len(groups) < _MIN_GROUPS:
        unit = 'distinct images' if group_key is None else f'"{group_key}" groups'
        raise InputError(
            f'{source}: {len(groups)} {unit} are too few to train and evaluate on; fine-tuning '
            f'requires at least {_MIN_GROUPS}, so label {_MIN_GROUPS - len(groups)} more'
        )
    classes = find_classes(chain.from_iterable(groups))
    if not classes:
        raise InputError(f'{source}: no class found; a class needs boxes in at least five images')
    if len(classes) > _MAX_CLASSES:
        raise InputError(
            f'{source}: found {len(classes):,} classes; fine-tuning supports at most {_MAX_CLASSES}'
        )
    _mark_partly_labeled([record for group in groups for record in chain(*group)], classes)
    # For each group and image, one record per class that has a box in the image.
    positives = [
        [
            [record for record in build_class_records(image_records, classes) if record.boxes]
            for image_records in group
        ]
        for group in groups
    ]
    group_classes = [{record.text for record in chain(*group)} for group in positives]
    split_indices = _sample_stratified_split(group_classes, Random(f'finetune {seed}'))
    splits = {
        split: [image_records for index in indices for image_records in groups[index]]
        for split, indices in split_indices.items()
    }
    train_groups = (positives[index] for index in split_indices['train'])
    train_positives = [image_records for image_records in chain(*train_groups) if image_records]
    image_counts = Counter(record.text for record in chain.from_iterable(train_positives))
    box_sizes = _compute_box_sizes(train_positives, classes, image_root)
    return FinetuneData(classes, splits, image_counts, box_sizes)


def _read_groups(
    files: Sequence[str | Path], image_root: str | Path | None, group_key: str | None
) -> list[_Group]:
    unique_files = {os.path.realpath(file): file for file in files}.values()
    records = chain.from_iterable(map(read_records, unique_files))
    table = RecordTable(records, image_root, key=ImageKeyResolver())
    groups = []
    for record_indices in group_by_image(table, group_key, image_root):
        records_by_image: dict[int, ImageRecords] = defaultdict(list)
        for index in record_indices:
            records_by_image[table.image_ids[index]].append(table[index])
        groups.append(list(records_by_image.values()))
    return groups


def _mark_partly_labeled(records: list[Record], classes: list[str]) -> None:
    """Add to `partly_labelled`, in place, the classes that a record's file never annotates.

    Otherwise, their unlabeled instances in that file's images would be trained on as background.
    """
    unannotated_by_file: dict[str, set[str]] = defaultdict(lambda: set(classes))
    for record in records:
        unannotated_by_file[record.source] -= get_annotated_classes([record])
    for record in records:
        partial_classes = record.extra.get('partly_labelled', [])  # True means all classes
        if not isinstance(partial_classes, list | bool):
            raise InputError(f'{record.location}: "partly_labelled" must be a list of classes')
        unannotated_classes = sorted(unannotated_by_file[record.source])
        if unannotated_classes and 'objects' in record.extra and partial_classes is not True:
            record.extra['partly_labelled'] = (partial_classes or []) + unannotated_classes


def _sample_stratified_split(group_classes: list[set[str]], rng: Random) -> dict[str, list[int]]:
    """Return each split's group indices, from the random candidate with the best class balance."""
    all_indices = range(len(group_classes))
    holdout_size = round(len(all_indices) / _HOLDOUT_DIVISOR)
    holdout_size = min(max(holdout_size, _MIN_HOLDOUT_SIZE), _MAX_HOLDOUT_SIZE)
    target_fraction = holdout_size / len(all_indices)
    class_totals = Counter(chain.from_iterable(group_classes))

    def compute_imbalance(holdout: list[int]) -> float:
        # `holdout` alternates between the calibration split and the test split.
        split_counts = (
            Counter(name for index in split for name in group_classes[index])
            for split in (holdout[::2], holdout[1::2])
        )
        return sum(
            (counts[name] / total - target_fraction) ** 2
            for counts in split_counts
            for name, total in class_totals.items()
        )

    candidates = (rng.sample(all_indices, 2 * holdout_size) for _ in range(_NUM_CANDIDATE_SPLITS))
    holdout = min(candidates, key=compute_imbalance)
    splits = set(all_indices) - set(holdout), holdout[::2], holdout[1::2]
    return {name: sorted(split) for name, split in zip(SPLIT_NAMES, splits, strict=True)}


def _compute_box_sizes(
    images: list[ImageRecords], classes: list[str], image_root: str | Path | None
) -> dict[str, list[float]]:
    box_sizes: dict[str, list[float]] = {name: [] for name in classes}
    for records in images:
        image_area = _get_image_area(records[0], image_root)
        for record in records:
            for x1, y1, x2, y2 in record.boxes or ():
                box_sizes[record.text].append(((x2 - x1) * (y2 - y1) / image_area) ** 0.5)
    return box_sizes


def _get_image_area(record: Record, image_root: str | Path | None) -> int:
    if record.width and record.height:
        return record.width * record.height
    path = photo_path(record, image_root)
    # This reads only the header. The file has been validated, so Pillow's warnings are redundant.
    with warnings.catch_warnings(action='ignore'), Image.open(path) as image:
        return image.width * image.height
