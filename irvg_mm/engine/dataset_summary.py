"""Content digests of a run's datasets, and a check for leakage between them."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

from mmengine.runner import Runner
from torch.utils.data import Dataset

from irvg_mm.datasets import GroundingDataset
from irvg_mm.engine.distributed import run_on_main_rank
from irvg_mm.records import Record, photo_path
from irvg_mm.records.image_identity import find_shared_images
from irvg_mm.utils.fileio import is_regular_file

# In these formats, changing any pixel changes the file's size or its last bytes.
_COMPRESSED_SUFFIXES = ('.jpg', '.jpeg', '.png', '.webp')
_HASHED_CHUNK_BYTES = 4096


class DatasetSummary(TypedDict):
    """A dataset's annotation file names, its record count per epoch and its content digest."""

    files: list[str]
    records: int
    digest: str | None


_summary_cache: WeakKeyDictionary[Runner, dict[str, DatasetSummary]] = WeakKeyDictionary()


def summarize_dataset(dataset: Any) -> DatasetSummary:
    """Summarize `dataset`. The digest is None unless it is a `GroundingDataset`.

    The digest covers the records in order, their images and the false alarm settings. It does not
    depend on paths or modification times.
    """
    metainfo = getattr(dataset, 'metainfo', {})
    return {
        'files': [Path(file).name for file in metainfo.get('ann_files', ())],
        'records': metainfo.get('num_expressions', len(dataset)),
        'digest': _hash_dataset(dataset) if isinstance(dataset, GroundingDataset) else None,
    }


def summarize_run_datasets(runner: Runner) -> dict[str, DatasetSummary]:
    """Summarize the 'training' and 'validation' data of `runner`. All ranks must call it."""
    if runner not in _summary_cache:
        datasets = _get_datasets(runner)
        _summary_cache[runner] = run_on_main_rank(
            lambda: {split: summarize_dataset(dataset) for split, dataset in datasets.items()}
        )
    return _summary_cache[runner]


def get_saved_digest(meta: dict[str, Any], split: str) -> str | None:
    """Return the dataset digest of `split` in a checkpoint's `meta`, or None if it has none."""
    return meta.get('dataset_summaries', {}).get(split, {}).get('digest')


def warn_on_data_leakage(runner: Runner) -> None:
    """Log a warning if validation images of `runner` are also in its training set."""
    datasets = _get_datasets(runner)
    train_set, val_set = datasets.get('training'), datasets.get('validation')
    if not (isinstance(train_set, GroundingDataset) and isinstance(val_set, GroundingDataset)):
        return
    image_records = (
        train_set.table.iter_first_record_per_image(),
        val_set.table.iter_first_record_per_image(),
    )
    if shared_records := find_shared_images(
        *image_records, train_set.image_root, val_set.image_root
    ):
        runner.logger.warning(
            f'the training set contains {len(shared_records):,} of {val_set.table.num_images:,} '
            f'validation images, such as {shared_records[0].image}, which inflates the validation '
            'metrics; `irvg split` splits by image'
        )


def _get_datasets(runner: Runner) -> dict[str, Dataset]:
    loops = {'training': runner.train_loop, 'validation': runner.val_loop}
    return {split: loop.dataloader.dataset for split, loop in loops.items() if loop is not None}


def _hash_dataset(dataset: GroundingDataset) -> str:
    hasher, table = hashlib.sha256(), dataset.table

    def update_hash(*values: object) -> None:
        hasher.update(json.dumps(values, default=str).encode())

    # Zero in test mode, where the table already contains the generated false alarms.
    false_alarm_count = dataset.metainfo['num_expressions'] - len(table)
    update_hash(false_alarm_count, sorted(dataset.false_alarm_modes) if false_alarm_count else None)
    labels = dataset.false_alarm_generator.instance_labels if false_alarm_count else None
    image_digests = []
    for record in table.iter_first_record_per_image():
        image_digests.append(_hash_image(record, dataset.image_root))
        if labels:
            update_hash(sorted(labels.get_categories(record.image) or ()))
    annotation_file_indices: dict[str, int] = {}  # metrics are reported per file
    for image_id, record in zip(table.image_ids, table, strict=True):
        file_index = annotation_file_indices.setdefault(record.source, len(annotation_file_indices))
        fields = record.text, record.boxes, record.kind, sorted(record.extra.items())
        update_hash(file_index, image_digests[image_id], *fields)
    return hasher.hexdigest()


def _hash_image(record: Record, image_root: Path | None) -> str:
    if not is_regular_file(path := photo_path(record, image_root)):
        return record.image  # A synthetic image has no file; its name determines its pixels.
    with path.open('rb') as file:
        if path.suffix.lower() not in _COMPRESSED_SUFFIXES:
            return hashlib.file_digest(file, 'sha256').hexdigest()
        file_size = os.fstat(file.fileno()).st_size
        first_chunk = file.read(_HASHED_CHUNK_BYTES)
        file.seek(max(file_size - _HASHED_CHUNK_BYTES, 0))
        return hashlib.sha256(b'%d %b%b' % (file_size, first_chunk, file.read())).hexdigest()
