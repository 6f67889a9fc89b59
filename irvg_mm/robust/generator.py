"""Generate swapped and edited false alarms, for `irvg robust` and for training datasets."""

import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from irvg_mm.generation.predicates import FAMILIES
from irvg_mm.language.editing import draw_edit
from irvg_mm.language.expression_index import ExpressionIndex
from irvg_mm.language.swapping import SwapSampler
from irvg_mm.records import Record
from irvg_mm.records.coco import InstanceLabels
from irvg_mm.records.image_identity import ImageKeyResolver
from irvg_mm.records.record_table import RecordTable

FALSE_ALARM_MODES = ('swap', 'edit')
#: The end of a message such as "N targets are in images with records ...".
BOX_GENERATED_REASON = 'generated from boxes, where only the boxes can prove a text false'
#: The `family` values of records from a detection converter or a synthetic scene.
_BOX_GENERATED_FAMILIES = (*FAMILIES, 'shape', 'dot')
#: Only images with more records stay cached, to bound the memory of each data loader worker.
_CACHE_RECORD_THRESHOLD = 32


class ImageRecordIndex:
    """Finds all records of an image, across different paths and identical copies of its file.

    Args:
        table: The records whose images are looked up.
        full_table: A superset of `table` to return records from; by default `table`.
        image_root: The base directory of relative image paths.
    """

    def __init__(
        self,
        table: RecordTable,
        full_table: RecordTable | None = None,
        image_root: str | Path | None = None,
    ) -> None:
        self._table, self._full_table = table, full_table or table
        resolve_key = ImageKeyResolver()
        id_by_key: dict[str, int] = {}
        self._canonical_ids = array('q')
        for image_id, record in enumerate(table.iter_first_record_per_image()):
            key = resolve_key(record, image_root)
            self._canonical_ids.append(id_by_key.setdefault(key, image_id))
        # Each image has a linked list of its IDs in `full_table`, in arrays that forked data
        # loader workers can share.
        self._heads = array('q', [-1]) * table.num_images
        self._links = array('q', [-1]) * self._full_table.num_images
        for full_id, record in enumerate(self._full_table.iter_first_record_per_image()):
            if (canonical_id := id_by_key.get(resolve_key(record, image_root))) is not None:
                self._links[full_id], self._heads[canonical_id] = self._heads[canonical_id], full_id

    def get_image_id(self, index: int) -> int:
        """Return the canonical (lowest) ID of the image of record `index`."""
        return self._canonical_ids[self._table.image_ids[index]]

    def iter_records(self, image_id: int) -> Iterator[Record]:
        """Yield the records of `full_table` whose image has the canonical ID `image_id`."""
        full_id = self._heads[image_id]
        while full_id >= 0:
            for index in self._full_table.get_record_indices(full_id):
                yield self._full_table[index]
            full_id = self._links[full_id]


class FalseAlarmGenerator:
    """Samples false alarms that no expression or instance label of their image suggests are true.

    Images with box-generated records get none: those records are a small sample of the texts that
    the boxes make true, and do not say which objects are unannotated.

    Args:
        table: The records to generate false alarms for, and the source of swapped texts.
        instances: The path of a COCO instances file for the images.
        full_table: `table` and any records that were filtered out of it.
        image_root: The base directory of relative image paths.

    Attributes:
        instance_labels: The contents of `instances`, or None.
        num_labeled_images: The number of images of `table` that `instances` lists.
    """

    def __init__(
        self,
        table: RecordTable,
        instances: str | Path | None = None,
        full_table: RecordTable | None = None,
        image_root: str | Path | None = None,
    ) -> None:
        self._table = table
        self.instance_labels = labels = None if instances is None else InstanceLabels(instances)
        self.num_labeled_images = labels.count_labeled_images(table) if labels else 0
        self._images = ImageRecordIndex(table, full_table, image_root)
        self._box_generated_mask = bytes(
            any(map(_has_box_generated_family, self._images.iter_records(image_id)))
            for image_id in range(table.num_images)
        )
        self._cached_samplers: dict[int, SwapSampler] = {}
        self._last_sampler: SwapSampler | None = None

    def is_box_generated(self, index: int) -> bool:
        """Return whether the image of record `index` has records generated from boxes."""
        return bool(self._box_generated_mask[self._images.get_image_id(index)])

    def sample(self, index: int, modes: Sequence[str], rng: random.Random) -> Record | None:
        """Return a false alarm for record `index` by the first successful of `modes`, or None."""
        if self.is_box_generated(index) or not self._table[index].boxes:
            return None
        sampler = self._get_sampler(self._images.get_image_id(index))
        for mode in modes:
            if mode == 'edit':
                categories, expression_index = sampler.present_categories, sampler.expression_index
                false_alarm = draw_edit(self._table, index, rng, categories, expression_index)
            else:
                false_alarm = sampler.sample(index, rng)
            if false_alarm:
                return false_alarm
        return None

    def sample_each(
        self, indices: Iterable[int], mode: str, seed: int, attempt: int = 0
    ) -> Iterator[Record]:
        """Yield at most one false alarm for each of `indices`, each from its own derived seed."""
        for index in indices:
            rng = random.Random(f'{mode} {seed} {index} {attempt}')
            if false_alarm := self.sample(index, [mode], rng):
                yield false_alarm

    def _get_sampler(self, image_id: int) -> SwapSampler:
        sampler = self._cached_samplers.get(image_id, self._last_sampler)
        if sampler and sampler.image_id == image_id:
            return sampler
        records = list(self._images.iter_records(image_id))
        sampler = SwapSampler(self._table, image_id, ExpressionIndex(records))
        if labels := self.instance_labels:
            lookups = map(labels.get_categories, {record.image for record in records})
            if category_sets := [categories for categories in lookups if categories is not None]:
                sampler.present_categories = frozenset[str]().union(*category_sets)
            sampler.labeled_categories = labels.categories
        if len(records) > _CACHE_RECORD_THRESHOLD:
            self._cached_samplers[image_id] = sampler
        else:
            self._last_sampler = sampler
        return sampler


def _has_box_generated_family(record: Record) -> bool:
    return 'category' in record.extra and record.extra.get('family') in _BOX_GENERATED_FAMILIES
