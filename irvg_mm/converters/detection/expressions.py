"""Generate records with expressions and false alarms from the boxes of an `Export`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from random import Random
from typing import TypedDict, Unpack

import numpy as np
from tabulate import tabulate

from irvg_mm.converters.base import Conversion, ConversionSummary
from irvg_mm.converters.detection.annotations import (
    Export,
    parse_partial_categories,
    rename_categories,
    suggest_singular_names,
)
from irvg_mm.converters.detection.orientation import apply_exif_orientation, read_upright_size
from irvg_mm.converters.detection.validation import (
    check_box_format,
    deduplicate_images,
    find_conflicting_copies,
    remove_empty_boxes,
    sanitize_boxes,
)
from irvg_mm.errors import InputError
from irvg_mm.generation.labeled_scene import COLOR_GRID_SIZE, LabeledScene, measure_colors
from irvg_mm.generation.negatives import FalseAlarm, generate_false_alarms, transfer_false_alarm
from irvg_mm.generation.positives import (
    Positive,
    sample_category_plurals,
    sample_plurals,
    sample_positives,
)
from irvg_mm.generation.predicates import FAMILIES, Predicate
from irvg_mm.language.class_names import CategoryVocabulary, format_category_name
from irvg_mm.records import Record
from irvg_mm.records.coco import AnnotatedImage, normalize_category_name
from irvg_mm.records.image_identity import get_relative_directory
from irvg_mm.records.photos import decode_image
from irvg_mm.utils.text import quote_value

_SINGULARS_PER_PLURAL = 3
_MAX_FALSE_ALARMS_PER_POSITIVE = 2
# `partly_labelled` is written as `true` if it would list more than this and half of the categories.
_MAX_PARTIAL_NAMES = 50

type _Positives = dict[LabeledScene, list[Positive]]
type _FalseAlarms = dict[LabeledScene, list[FalseAlarm]]


class DetectionOptions(TypedDict, total=False):
    """The keyword arguments of every detection converter.

    Attributes:
        image_root: The image directory. The default is to search inside the export.
        split: Comma-separated split names, or 'all'. The default is all but the test splits.
        names: Category renames, as 'OLD=NEW'.
        per_photo: The maximum number of single-target expressions per image. The default is 12.
        partly_labelled: Comma-separated categories that have unlabeled objects, or 'all'.
        boxless_is_empty: Treat an image without boxes as empty, instead of skipping it.
        seed: The seed for sampling expressions. The default is 0.
    """

    image_root: Path | None
    split: str | None
    names: Sequence[str]
    per_photo: int
    partly_labelled: Sequence[str]
    boxless_is_empty: bool
    seed: int


def describe(export: Export, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Validate `export` in place, and generate records whose paths are relative to `output`."""
    if (per_photo := options.get('per_photo', 12)) < 1:
        raise InputError(f'--per-photo must be at least 1, got {per_photo}')
    name_map = rename_categories(export, options.get('names', ()))
    partly_labelled = options.get('partly_labelled', ())
    partial_categories = parse_partial_categories(partly_labelled, name_map, export.source)
    boxless_is_empty = options.get('boxless_is_empty', False)
    export.images.sort(key=lambda image: image.file_name in export.unlabeled_names)
    deduplicate_images(export)
    files, summary = export.image_files, export.summary
    roots = {file.root for file in files.values()}
    relative_roots = {root: get_relative_directory(root, output) for root in roots}

    def iter_records() -> Iterator[Record]:
        apply_exif_orientation(export)
        vocabulary, rng = _build_vocabulary(export), Random(options.get('seed', 0))
        positives: _Positives = {}
        for image, size in _select_usable_images(export, boxless_is_empty):
            sanitize_boxes(image, size, summary)
            scene = LabeledScene(image, size, vocabulary, partial_categories)
            if path := export.get_image_path(image):
                measure_colors(scene, _read_pixels(path, size, export.source))
            positives[scene] = sample_positives(scene, per_photo, rng)
        conflicting = find_conflicting_copies(export, (scene.annotations for scene in positives))
        false_alarms = _add_plurals_and_false_alarms(positives, conflicting, per_photo, rng)
        if not any(positives.values()):
            reasons = '; '.join(summary.format_skipped()) or 'all are partly labeled or ambiguous'
            raise InputError(f'{export.source}: no box can be described: {reasons}')
        for scene in positives:
            name = scene.annotations.file_name
            is_all_partial = partial_categories == export.categories or name in conflicting
            if file := files.get(name):
                name = Path(relative_roots[file.root], file.name).as_posix()
            _skip_unused_boxes(scene, positives[scene], summary)
            records = list(_make_records(name, scene, positives[scene], false_alarms[scene]))
            if not records:
                summary.add_skipped('image without a verifiable expression', name)
                continue
            if video := export.video_names.get(scene.annotations.file_name):
                for record in records:
                    record.extra['video'] = video
            records[0].extra['objects'] = _group_boxes_by_category(scene.annotations)
            partial = is_all_partial or _list_partial_categories(scene, export, partial_categories)
            if partial:
                records[0].extra['partly_labelled'] = partial
            yield from records
        summary.notes.append(_format_family_counts(positives, false_alarms))
        summary.notes += _iter_notes(export, partial_categories, boxless_is_empty)
        if hint := suggest_singular_names(name_map):
            summary.notes.append(hint)

    inputs = [*export.inputs, *(file.path for file in files.values())]
    return Conversion(iter_records(), inputs=inputs, summary=summary)


def _build_vocabulary(export: Export) -> CategoryVocabulary:
    """Relate the categories. "K" and "k" are confusable, but neither describes the other."""
    vocabulary = CategoryVocabulary(export.categories)
    for name, hyponyms in vocabulary.hyponyms.items():
        key = normalize_category_name(name)
        hyponyms -= {other for other in hyponyms if normalize_category_name(other) == key}
    return vocabulary


def _select_usable_images(
    export: Export, boxless_is_empty: bool
) -> list[tuple[AnnotatedImage, tuple[int, int]]]:
    """Return each image that can produce records, with its (width, height). Skip the others."""
    usable = []
    for image in export.images:
        remove_empty_boxes(image, export.summary)
        if export.image_files and image.file_name not in export.image_files:
            export.summary.add_skipped('image not found', image.file_name)
        elif image.instances or image.negative_categories or boxless_is_empty:
            usable.append((image, _get_image_size(image, export)))
        else:
            missing = 'label file' if image.file_name in export.unlabeled_names else 'box'
            reason = f'image with no {missing}; --boxless-is-empty treats it as empty'
            export.summary.add_skipped(reason, image.file_name)
    check_box_format(usable, export.source)
    return usable


def _get_image_size(image: AnnotatedImage, export: Export) -> tuple[int, int]:
    if image.width and image.height:
        return image.width, image.height
    if (path := export.get_image_path(image)) is None:
        reason = 'has no width and height, and its file was not found; pass --image-root'
        raise InputError(f'{export.source}: {quote_value(image.file_name)} {reason}')
    width, height = read_upright_size(path)
    return image.width or width, image.height or height


def _read_pixels(path: Path, declared_size: tuple[int, int], source: Path) -> np.ndarray:
    pixels, width, height = decode_image(path, COLOR_GRID_SIZE)
    if declared_size != (width, height):
        raise InputError(
            f'{path}: the upright image is {width}x{height}, but {source} declares '
            f'{declared_size[0]}x{declared_size[1]}; was it resized or rotated after labeling?'
        )
    return pixels


def _add_plurals_and_false_alarms(
    positives: _Positives, conflicting_names: Set[str], max_singulars: int, rng: Random
) -> _FalseAlarms:
    """Append plurals to `positives`, and return the false alarms of singulars and plurals.

    The images in `conflicting_names` get neither, because their labels may not be exhaustive.
    """
    reliable = {
        scene: singulars
        for scene, singulars in positives.items()
        if scene.annotations.file_name not in conflicting_names
    }
    max_plurals = math.ceil(max_singulars / _SINGULARS_PER_PLURAL)
    ratio = _MAX_FALSE_ALARMS_PER_POSITIVE
    false_alarms: _FalseAlarms = {scene: [] for scene in positives}
    false_alarms |= generate_false_alarms(reliable, ratio * max_singulars, rng)
    plurals = {
        scene: sample_plurals(scene, max_plurals, rng)
        or ([] if singulars else sample_category_plurals(scene, max_plurals, rng))
        for scene, singulars in reliable.items()
    }
    for scene, plural_alarms in generate_false_alarms(plurals, ratio * max_plurals, rng).items():
        positives[scene] += plurals[scene]
        false_alarms[scene] += plural_alarms
    all_positives = [positive for scene in positives for positive in positives[scene]]
    for scene in reliable:
        if not (positives[scene] or false_alarms[scene]):
            false_alarms[scene] = transfer_false_alarm(scene, all_positives, rng)
    return false_alarms


def _skip_unused_boxes(
    scene: LabeledScene, positives: list[Positive], summary: ConversionSummary
) -> None:
    image = scene.annotations
    targets = {target for positive in positives for target in positive.objects}
    crowds = {
        (instance.category, instance.box) for instance in image.instances if instance.is_crowd
    }
    for instance in scene:
        if instance in targets or (instance.category, instance.box) in crowds:
            continue  # `sanitize_boxes` has counted the crowds.
        if instance.is_difficult:
            reason = 'box marked difficult'
        else:
            reason = 'tiny box' if instance.is_tiny else 'box without an expression'
        summary.add_skipped(reason, image.file_name, instance.category)


def _make_records(
    image: str, scene: LabeledScene, positives: list[Positive], false_alarms: list[FalseAlarm]
) -> Iterator[Record]:
    def make_extra(predicate: Predicate) -> dict[str, str]:
        return {'family': predicate.record_family, 'category': predicate.category}

    for positive in positives:
        boxes = tuple(target.box for target in positive.objects)
        yield Record(image, positive.text, boxes, *scene.size, extra=make_extra(positive.predicate))
    for alarm in false_alarms:
        extra = make_extra(alarm.predicate) | {'source_text': alarm.source_text}
        yield Record(image, alarm.text, (), *scene.size, kind=alarm.kind, extra=extra)


def _group_boxes_by_category(image: AnnotatedImage) -> dict[str, list[list[float]]]:
    boxes: dict[str, list[list[float]]] = {}
    for instance in image.instances:
        if not instance.is_crowd:
            boxes.setdefault(format_category_name(instance.category), []).append(list(instance.box))
    return boxes


def _list_partial_categories(
    scene: LabeledScene, export: Export, partial_categories: Set[str]
) -> list[str] | bool:
    """Return the categories that may have unlabeled objects in `scene`, or True for a long list."""
    image, max_names = scene.annotations, max(_MAX_PARTIAL_NAMES, len(export.categories) // 2)
    if len(partial_categories) > max_names:
        return True
    partial = scene.crowd_categories.union(partial_categories, image.not_exhaustive)
    if image.negative_categories is not None:
        verified = image.negative_categories.union(scene.objects)
        if len(export.categories) - len(verified) > max_names:
            return True
        partial |= export.categories - verified
    return sorted(set(map(format_category_name, partial)))


def _format_family_counts(positives: _Positives, false_alarms: _FalseAlarms) -> str:
    counts = [
        Counter(item.predicate.record_family for items in by_scene.values() for item in items)
        for by_scene in (positives, false_alarms)
    ]
    rows = [(family, *(count[family] for count in counts)) for family in FAMILIES]
    return tabulate(rows, ('family', 'targets', 'false alarms'), tablefmt='plain', intfmt=',')


def _iter_notes(
    export: Export, partial_categories: Set[str], boxless_is_empty: bool
) -> Iterator[str]:
    yield "each image's first record lists all its boxes, including those without an expression"
    if variants := sorted(n for n in export.categories if n != normalize_category_name(n)):
        yield f'models may confuse {quote_value(variants)} with another spelling; pass --names'
    if export.merged_group_count:
        yield f'{export.merged_group_count:,} objects were merged from shapes that share a group_id'
    if boxless_is_empty and export.unlabeled_names:
        yield f'{len(export.unlabeled_names):,} images have no label file, and are treated as empty'
    if not export.image_files:
        yield 'the images were not found, so no expression names a color; pass --image-root'
    if partial_categories == export.categories:
        yield 'no category is assumed to be fully labeled, so there are no false alarms'
        return
    exceptions = f' except {", ".join(sorted(partial_categories))}' if partial_categories else ''
    is_federated = any(
        image.negative_categories is not None or image.not_exhaustive for image in export.images
    )
    condition = ", unless an image's annotations say otherwise" if is_federated else ''
    yield (
        f'all categories{exceptions} are assumed to be fully labeled{condition}; '
        'pass any with unlabeled objects to --partly-labelled'
    )
