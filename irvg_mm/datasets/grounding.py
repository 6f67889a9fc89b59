"""The dataset for records files, with optional generated false alarms, and its sampler."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmdet.registry import DATA_SAMPLERS, DATASETS
from mmengine.dataset import Compose, DefaultSampler
from torch.utils.data import Dataset

from irvg_mm.compat import log_warning
from irvg_mm.datasets.transforms import Results, build_pipeline_input, check_image_size
from irvg_mm.errors import InputError
from irvg_mm.generation.labeled_scene import normalize_box
from irvg_mm.records import Record, is_plural, photo_path, read_records
from irvg_mm.records.image_identity import ImageKeyResolver
from irvg_mm.records.photos import DecodedImage, decode_image
from irvg_mm.records.record_table import RecordTable
from irvg_mm.records.validation import find_box_error
from irvg_mm.robust.generator import BOX_GENERATED_REASON, FALSE_ALARM_MODES, FalseAlarmGenerator
from irvg_mm.structures import Expression
from irvg_mm.utils.boxes import Box

# False alarm generation must succeed for this fraction of a sample of this many targets.
_MIN_SUCCESS_RATE = 0.5
_NUM_TRIAL_TARGETS = 50
_MAX_FALSE_ALARM_RATIO = 100
_FULL_IMAGE_BOX = (0.0, 0.0, 1.0, 1.0)


class SampleKey(NamedTuple):
    """A dataset index with the seed and the epoch, which together determine a training sample."""

    seed: int
    epoch: int
    item_index: int


@DATA_SAMPLERS.register_module()
class EpochSampler(DefaultSampler):
    """Yields a `SampleKey` for each index of MMEngine's `DefaultSampler`.

    Persistent workers hold their own copy of the dataset and are not notified of a new epoch, so
    with integer indices they would repeat the same false alarms and augmentations.

    Attributes:
        start_index: How many of this rank's samples to skip, when resuming within an epoch.
    """

    start_index = 0

    def __iter__(self) -> Iterator[SampleKey]:
        indices = islice(super().__iter__(), self.start_index, None)
        return iter([SampleKey(self.seed, self.epoch, index) for index in indices])


class RecordFilter:
    """Excludes the records that satisfy a predicate, and counts them.

    Args:
        is_excluded: The predicate.
        description: Completes the log message "excluded M of N records".
    """

    def __init__(self, is_excluded: Callable[[Record], bool], description: str) -> None:
        self.is_excluded = is_excluded
        self.description = description
        self.excluded_count = 0

    def apply(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the `records` that are not excluded, then log the count."""
        total_count = 0
        for record in records:
            total_count += 1
            if self.is_excluded(record):
                self.excluded_count += 1
            else:
                yield record
        if count := self.excluded_count:
            log_warning(f'excluded {count:,} of {total_count:,} records {self.description}')


def build_image_matcher(files: list[Path], image_root: Path | None) -> Callable[[Record], bool]:
    """Return a predicate for whether a record's image occurs in the records `files`."""
    get_image_key = ImageKeyResolver()
    records = chain.from_iterable(read_records(file, require_boxes=False) for file in files)
    image_keys = {get_image_key(record, image_root) for record in records}
    return lambda record: get_image_key(record, image_root) in image_keys


@DATASETS.register_module()
class GroundingDataset(Dataset):
    """A dataset whose items are one image and up to `texts_per_photo` of its expressions.

    An epoch contains every expression once. Expressions are indexed in file order, followed by the
    generated false alarms. All randomness of an item is derived from its `SampleKey`.

    Args:
        ann_file: One or more records files.
        pipeline: The transforms, ending in `PackGroundingInputs`.
        data_root: The base directory of relative `ann_file` and `image_root` paths.
        image_root: The base directory of relative image paths; by default that of each file.
        false_alarms: How to generate negative expressions, anew in each epoch. 'swap' takes an
            expression from another image, as in the paper's robust training set. 'edit' changes one
            word of a target's expression, which gives a hard negative. A list mixes both. Images
            whose records were generated from boxes get none.
        false_alarm_ratio: Absent records per target, including those in the files.
        instances: A COCO-format file. No false alarm then names an object in its image.
        skip_several_targets: Exclude records with several boxes, and plural false alarms. The
            runner sets this for a model that predicts one box.
        skip_photos_of: Records files whose images are excluded, such as the test splits.
        texts_per_photo: By default 1 in training, as in the paper, and unlimited in `test_mode`.
        indices: Use only the first `indices` records, for debugging a config.
        test_mode: Keep the file order, and generate the same false alarms in every run.

    Attributes:
        decode_side: The minimum long side at which images are decoded. The runner sets it.
        table: The records that remain after filtering.
        num_excluded_plurals: The number of records that `skip_several_targets` excluded.
    """

    decode_side: int | None = None
    num_excluded_plurals: int
    table: RecordTable
    _target_indices: np.ndarray

    def __init__(
        self,
        *,
        ann_file: str | Sequence[str],
        pipeline: Sequence[dict | Callable],
        data_root: str = '',
        image_root: str | None = None,
        false_alarms: str | Sequence[str] | None = None,
        false_alarm_ratio: float = 1.0,
        instances: str | None = None,
        skip_several_targets: bool = False,
        skip_photos_of: str | Sequence[str] = (),
        texts_per_photo: int | None = None,
        indices: int | None = None,
        test_mode: bool = False,
    ) -> None:
        if not 0 < false_alarm_ratio <= _MAX_FALSE_ALARM_RATIO:
            raise InputError(
                f'false_alarm_ratio must be in (0, {_MAX_FALSE_ALARM_RATIO}], '
                f'got {false_alarm_ratio}'
            )
        if texts_per_photo is None:
            texts_per_photo = sys.maxsize if test_mode else 1
        if texts_per_photo < 1:
            raise InputError(f'texts_per_photo must be at least 1, got {texts_per_photo}')
        modes = [false_alarms] if isinstance(false_alarms, str) else list(false_alarms or ())
        if not set(modes) <= set(FALSE_ALARM_MODES):
            raise InputError(
                f"false_alarms must be 'swap', 'edit', both or None, got {false_alarms!r}"
            )
        self.false_alarm_modes = modes
        self.ann_files = _join_paths(data_root, ann_file)
        self.image_root = None if image_root is None else Path(data_root, image_root)
        self.pipeline = Compose(list(pipeline))
        self.max_texts_per_item = texts_per_photo
        self.test_mode = test_mode

        held_out_files = _join_paths(data_root, skip_photos_of or ())
        self._load_table(skip_several_targets, held_out_files, max_records=indices)
        source_indices = self._target_indices[:0]
        if modes:
            instances_path = None if instances is None else Path(data_root, instances)
            # Excluded records still prove that an expression is true of an image.
            is_subset = self.num_excluded_plurals or indices is not None
            full_table = RecordTable(self.load_records(), self.image_root) if is_subset else None
            self.false_alarm_generator = FalseAlarmGenerator(
                self.table, instances_path, full_table, self.image_root
            )
            source_indices = self._select_false_alarm_sources(false_alarm_ratio)
            self._check_success_rate(source_indices)
        if test_mode and len(source_indices):
            # Generate them once, so that a failed generation adds no record to the metrics.
            rng = random.Random(0)
            generated = map(self._generate_false_alarm, source_indices.tolist(), repeat(rng))
            self.table = RecordTable(chain(self.table, filter(None, generated)), self.image_root)
            source_indices = source_indices[:0]
        self._build_item_index(source_indices)

    @property
    def metainfo(self) -> dict[str, Any]:
        """The number of expressions per epoch and the annotation files, for the evaluator."""
        num_expressions = len(self._record_indices)
        return {'num_expressions': num_expressions, 'ann_files': [*map(str, self.ann_files)]}

    def load_records(self) -> Iterable[Record]:
        """Return the records of all annotation files, before filtering."""
        return chain.from_iterable(map(read_records, self.ann_files))

    def check_image_exists(self, record: Record) -> None:
        """Raise `InputError` if the image of `record` is missing. Called before training starts."""
        path = photo_path(record, self.image_root)
        if not path.is_file():
            raise InputError(f'{record.location}: {path}: no such image')

    def load_image(self, record: Record) -> np.ndarray:
        """Return the full-size image of `record` as (H, W, 3) BGR, with EXIF rotation applied."""
        return self._decode_image(record, long_side=None).pixels

    def __len__(self) -> int:
        return len(self._item_image_ids)

    def __getitem__(self, key: SampleKey | int) -> Results:
        if not isinstance(key, SampleKey):
            key = SampleKey(seed=0, epoch=0, item_index=key)
        if self.test_mode:
            key = key._replace(seed=0, epoch=0)
        # The seed strings in this module are fixed: changing one breaks exact resume.
        rng = random.Random(f'item {key.seed} {key.epoch} {key.item_index}')
        if not self.test_mode:
            # MMDetection's transforms use NumPy's global generator.
            np.random.seed(rng.getrandbits(32))
        indices = self._get_expression_indices(key)
        records = [self._get_record(index, key) for index in indices]
        if type(self).load_image is GroundingDataset.load_image:
            image = self._decode_image(records[0], self.decode_side)
        else:
            image = DecodedImage.from_array(self.load_image(records[0]))
        expressions = [
            Expression(record, record.text, _normalize_target_boxes(record, image), index)
            for index, record in zip(indices, records, strict=True)
        ]
        protected_boxes: list[Box] = []
        for expression in expressions:
            boxes = expression.boxes or self._sample_proxy_boxes(expression.index, image, rng)
            protected_boxes += boxes
        return self.pipeline(build_pipeline_input(image, expressions, rng, protected_boxes))

    def _load_table(
        self, skip_plurals: bool, held_out_files: list[Path], max_records: int | None
    ) -> None:
        records = self.load_records()
        plural_filter = RecordFilter(is_plural, 'with several targets')
        if skip_plurals:
            records = plural_filter.apply(records)
        if held_out_files:
            is_held_out = build_image_matcher(held_out_files, self.image_root)
            records = RecordFilter(is_held_out, 'on images of skip_photos_of').apply(records)
        self.table = RecordTable(islice(records, max_records), self.image_root)
        self.num_excluded_plurals = plural_filter.excluded_count
        if not len(self.table):
            message = f'{", ".join(map(str, self.ann_files))}: there are no records'
            if self.num_excluded_plurals:
                message += ' except those with several targets, and the model predicts one box'
            raise InputError(message)
        has_target = []
        for record in self.table:
            _check_boxes(record, record.width, record.height)
            has_target.append(bool(record.boxes))
        self._target_indices = np.flatnonzero(has_target)
        for record in self.table.iter_first_record_per_image():
            self.check_image_exists(record)

    def _decode_image(self, record: Record, long_side: int | None) -> DecodedImage:
        try:
            return decode_image(photo_path(record, self.image_root), long_side)
        except InputError as error:
            raise InputError(f'{record.location}: {error}') from None

    def _select_false_alarm_sources(self, ratio: float) -> np.ndarray:
        """Return, for each false alarm to generate, the index of the target it derives from."""
        generator, num_targets = self.false_alarm_generator, len(self._target_indices)
        is_eligible = ~np.array([generator.is_box_generated(i) for i in range(len(self.table))])
        eligible_targets = self._target_indices[is_eligible[self._target_indices]]
        num_absent = len(self.table) - num_targets
        num_generated = max(round(len(eligible_targets) * (ratio + 1)) - int(is_eligible.sum()), 0)
        if num_generated:
            log_warning(f'generating {num_generated:,} false alarms; the files have {num_absent:,}')
        num_ineligible = num_targets - len(eligible_targets)
        if num_ineligible and num_absent + num_generated < round(num_targets * ratio):
            log_warning(
                f'{self.table[0].source}: {num_absent + num_generated:,} absent records for '
                f'{num_targets:,} targets, fewer than false_alarm_ratio requires: '
                f'{num_ineligible:,} targets are on images with records {BOX_GENERATED_REASON}; '
                'add absent records to the file'
            )
        positions = np.arange(num_generated) * len(eligible_targets) // max(num_generated, 1)
        return eligible_targets[positions]

    def _check_success_rate(self, source_indices: np.ndarray) -> None:
        """Reject data that allows so few false alarms that the model could not learn absence."""
        trials = source_indices[:: max(len(source_indices) // _NUM_TRIAL_TARGETS, 1)].tolist()
        num_successes = sum(
            self._generate_false_alarm(index, random.Random(0)) is not None for index in trials
        )
        if num_successes < _MIN_SUCCESS_RATE * len(trials):
            raise InputError(
                f'{self.table[trials[0]].source}: only {num_successes} of {len(trials)} targets '
                f'allow a false alarm by {" or ".join(self.false_alarm_modes)}, because the images '
                'share their expressions or objects; add absent records and set false_alarms=None'
            )

    def _generate_false_alarm(self, index: int, rng: random.Random) -> Record | None:
        """Try a random mode for the target `index`, then the other modes, and finally a swap."""
        modes = dict.fromkeys([rng.choice(self.false_alarm_modes), *self.false_alarm_modes, 'swap'])
        return self.false_alarm_generator.sample(index, list(modes), rng)

    def _build_item_index(self, source_indices: np.ndarray) -> None:
        """Divide the expressions of each image, including its false alarms, into items."""
        self._record_indices = np.concatenate([np.arange(len(self.table)), source_indices])
        self._expression_image_ids = np.asarray(self.table.image_ids)[self._record_indices]
        expression_counts = np.bincount(self._expression_image_ids)
        item_counts = -(-expression_counts // self.max_texts_per_item)  # ceiling division
        self._sorted_order = np.argsort(self._expression_image_ids, kind='stable')
        self._shuffled_orders: dict[tuple[int, int], np.ndarray] = {}
        self._expression_offsets = np.concatenate([[0], expression_counts.cumsum()])
        self._item_offsets = np.concatenate([[0], item_counts.cumsum()])
        self._item_image_ids = np.repeat(np.arange(len(item_counts)), item_counts)

    def _get_expression_indices(self, key: SampleKey) -> list[int]:
        item_index = range(len(self))[key.item_index]  # resolves a negative index
        image_id = self._item_image_ids[item_index]
        start, stop = self._expression_offsets[image_id : image_id + 2]
        is_shuffled = not self.test_mode and 1 < self.max_texts_per_item < stop - start
        order = self._get_shuffled_order(key.seed, key.epoch) if is_shuffled else self._sorted_order
        # The items of an image take its expressions round-robin.
        first_item, end_item = self._item_offsets[image_id : image_id + 2]
        return order[start + item_index - first_item : stop : end_item - first_item].tolist()

    def _get_shuffled_order(self, seed: int, epoch: int) -> np.ndarray:
        """Return the expression indices sorted by image, and shuffled within each image."""
        if (seed, epoch) not in self._shuffled_orders:
            rng = np.random.default_rng(random.Random(f'photos {seed} {epoch}').getrandbits(64))
            sort_keys = rng.random(len(self._record_indices)), self._expression_image_ids
            self._shuffled_orders = {(seed, epoch): np.lexsort(sort_keys)}
        return self._shuffled_orders[seed, epoch]

    def _get_record(self, index: int, key: SampleKey) -> Record:
        if index < len(self.table):
            return self.table[index]
        rng = random.Random(f'false alarm {key.seed} {key.epoch} {index}')
        source_index = int(self._record_indices[index])
        # If generation fails, the target is repeated, because the epoch length is fixed.
        return self._generate_false_alarm(source_index, rng) or self.table[source_index]

    def _sample_proxy_boxes(self, index: int, image: DecodedImage, rng: random.Random) -> list[Box]:
        """Return boxes to constrain a negative's crop, which would otherwise leak its label."""
        record = self.table[self._record_indices[index]]
        if not record.boxes and len(self._target_indices):
            record = self.table[rng.choice(self._target_indices)]
        size = record.width or image.width, record.height or image.height
        return [normalize_box(box, size) for box in record.boxes or ()] or [_FULL_IMAGE_BOX]


def _join_paths(root: str, names: str | Path | Sequence[str]) -> list[Path]:
    return [Path(root, name) for name in ([names] if isinstance(names, str | Path) else names)]


def _check_boxes(record: Record, width: int | None, height: int | None) -> None:
    for box in record.boxes or ():
        if message := find_box_error(box, width, height):
            raise InputError(f'{record.location}: {message}')


def _normalize_target_boxes(record: Record, image: DecodedImage) -> tuple[Box, ...]:
    check_image_size(record, image)
    _check_boxes(record, image.width, image.height)
    return tuple(normalize_box(box, (image.width, image.height)) for box in record.boxes or ())
