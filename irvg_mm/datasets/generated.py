"""Datasets that generate their records as they load."""

from collections.abc import Iterator, Sequence
from typing import Any, override

import numpy as np
from mmdet.registry import DATASETS

from irvg_mm.datasets.grounding import GroundingDataset
from irvg_mm.generation.shape_expressions import generate_plural_records, generate_scene_records
from irvg_mm.generation.shape_scenes import render_scene
from irvg_mm.language.class_names import build_class_records
from irvg_mm.records import Record
from irvg_mm.records.record_table import RecordTable


@DATASETS.register_module()
class ShapesDataset(GroundingDataset):
    """Synthetic scenes of colored shapes, which need no files.

    Args:
        split: Seeds the scenes, so splits with different names are disjoint.
        num_scenes: The number of images.
        targets: Single-target expressions per scene.
        edited_and_swapped: False alarms per scene.
        only_swaps: Generate all false alarms by swapping, as the paper does for training.
        plurals: The maximum number of multi-target expressions per scene.
        plural_false_alarms: The maximum number of false plurals, such as "both" for one object.
        **kwargs: The arguments of `GroundingDataset` other than paths. `false_alarms` has no
            effect, because only a scene's layout can prove an expression false.
    """

    def __init__(
        self,
        *,
        split: str,
        num_scenes: int,
        targets: int,
        edited_and_swapped: int,
        only_swaps: bool = False,
        plurals: int = 0,
        plural_false_alarms: int = 0,
        **kwargs: Any,
    ) -> None:
        self.split = split
        self.num_scenes = num_scenes
        self.singular_counts = {'targets': targets, 'false_alarms': edited_and_swapped}
        self.plural_counts = {'targets': plurals, 'false_alarms': plural_false_alarms}
        self.only_swaps = only_swaps
        super().__init__(ann_file=f'{split} scenes', **kwargs)

    @override
    def load_records(self) -> Iterator[Record]:
        for index in range(self.num_scenes):
            yield from generate_scene_records(
                self.split, index, **self.singular_counts, only_swaps=self.only_swaps
            )
            yield from generate_plural_records(self.split, index, **self.plural_counts)

    @override
    def check_image_exists(self, record: Record) -> None:
        """Do nothing: a scene is rendered from its name."""

    @override
    def load_image(self, record: Record) -> np.ndarray:
        return render_scene(record.image)


@DATASETS.register_module()
class ClassDataset(GroundingDataset):
    """Detection data for `OwnClassesIRVG`: one item per image, with one expression per class.

    Args:
        classes: The model's class names. Each expression has all annotated boxes of its class.
        **kwargs: `pipeline`, and the arguments of `GroundingDataset` that select files and images.
    """

    def __init__(self, *, classes: Sequence[str], **kwargs: Any) -> None:
        self.classes = list(classes)
        super().__init__(texts_per_photo=len(classes), **kwargs)

    @override
    def load_records(self) -> Iterator[Record]:
        table = RecordTable(super().load_records(), self.image_root)
        for image_id in range(table.num_images):
            records = [table[index] for index in table.get_record_indices(image_id)]
            yield from build_class_records(records, self.classes)
