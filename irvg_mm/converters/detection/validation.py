"""Format-independent checks of detection labels: duplicates, box format and invalid boxes."""

import math
import os
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from irvg_mm.converters.base import ConversionSummary
from irvg_mm.converters.detection.annotations import Export
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage, Instance
from irvg_mm.records.image_identity import ImageKeyResolver
from irvg_mm.records.validation import find_box_error
from irvg_mm.utils.boxes import Box, clip_box, compute_box_iou
from irvg_mm.utils.text import quote_value

_DUPLICATE_IOU_THRESHOLD = 0.9
_EDGE_TOLERANCE = 0.02  # The fraction of the image size by which a box may cross the edge.
# Annotation errors are rare, whereas a wrong box format moves about half the boxes out of bounds.
_MAX_OUTLIER_FRACTION = 0.1
_MAX_OUTLIER_COUNT = 3
_DUPLICATE_BOX = 'duplicate box'


def deduplicate_images(export: Export) -> None:
    """Keep one entry per file in `export.images`. Entries that disagree raise an `InputError`."""
    unique_images: dict[str, AnnotatedImage] = {}
    for image in export.images:
        path = export.get_image_path(image)
        key = os.path.realpath(path) if path else os.path.normpath(image.file_name)
        first = unique_images.setdefault(key, image)
        if first is image:
            continue
        is_resized = (first.width, first.height) != (image.width, image.height)
        if is_resized or not _has_same_labels(first, image):
            file = export.image_files.get(image.file_name)
            raise InputError(
                f'{export.source}: {quote_value(file.name if file else image.file_name)} is listed '
                f'under the ids {quote_value(first.id)} and {quote_value(image.id)}, whose '
                f'{"sizes" if is_resized else "labels"} differ; if they are two images, give each '
                'its own path, and otherwise keep one entry with all the boxes'
            )
        first.not_exhaustive |= image.not_exhaustive
        export.summary.add_skipped('duplicate image entry with the same labels', image.file_name)
    export.images = list(unique_images.values())


def find_conflicting_copies(export: Export, images: Iterable[AnnotatedImage]) -> set[str]:
    """Return the names of the `images` that have an identical copy with different labels."""
    resolver, copies = ImageKeyResolver(), defaultdict[str, list[AnnotatedImage]](list)
    for image in images:
        if path := export.get_image_path(image):
            copies[resolver.resolve_file(image.file_name, path)].append(image)
    names: set[str] = set()
    for first, *others in copies.values():
        if not all(_has_same_labels(first, other) for other in others):
            names.update(image.file_name for image in (first, *others))
    if names:
        export.summary.notes.append(
            f'{len(names):,} images have a copy with different labels, such as '
            f'{quote_value(min(names))}; they keep their targets, and get no false alarms'
        )
    return names


def check_box_format(images: list[tuple[AnnotatedImage, tuple[int, int]]], source: Path) -> None:
    """Raise an `InputError` if the boxes of `source` were evidently not xywh in pixels.

    `images` pairs each image, whose boxes are already converted to xyxy, with its (width, height).
    """
    total = normalized_count = overflow_count = outside_count = xyxy_count = 0
    example = ''
    for image, size in images:
        max_x, max_y = (length * (1 + _EDGE_TOLERANCE) + 1 for length in size)
        for instance in image.instances:
            x1, y1, x2, y2 = instance.box
            width, height = x2 - x1, y2 - y1
            total += 1
            normalized_count += 0 < max(x1, y1, width, height) <= 1
            overflow_count += x2 > max_x or y2 > max_y
            xyxy_count += x1 < width <= max_x and y1 < height <= max_y
            if find_box_error(instance.box, *size):
                outside_count += 1
                example = example or (
                    f'{quote_value(instance.category)} on {quote_value(image.file_name)}'
                )
    max_outliers = _MAX_OUTLIER_FRACTION * total
    if normalized_count > total / 2:
        raise InputError(
            f'{source}: {normalized_count:,} of {total:,} boxes are normalized; expected pixels'
        )
    if overflow_count > max_outliers and xyxy_count >= (1 - _MAX_OUTLIER_FRACTION) * total:
        raise InputError(
            f'{source}: {overflow_count:,} of {total:,} boxes exceed the image, and '
            f'{"all" if xyxy_count == total else f"{xyxy_count:,}"} fit as [x1, y1, x2, y2]; '
            'expected [x, y, width, height]'
        )
    if outside_count > min(total / 2, max(_MAX_OUTLIER_COUNT, max_outliers)):
        raise InputError(
            f'{source}: {outside_count:,} of {total:,} boxes exceed the image, such as {example}; '
            'expected [x, y, width, height] from the top left corner, in pixels of these images'
        )


def remove_empty_boxes(image: AnnotatedImage, summary: ConversionSummary) -> None:
    """Remove the zero-area boxes of `image`, which accidental clicks create, and count them."""
    for instance in image.instances:
        if not _compute_area(instance.box):
            summary.add_skipped('box without area', image.file_name, instance.category)
    image.instances = [instance for instance in image.instances if _compute_area(instance.box)]


def sanitize_boxes(
    image: AnnotatedImage, size: tuple[int, int], summary: ConversionSummary
) -> None:
    """Clip the boxes of `image` to `size`, remove duplicates, and mark unreliable ones as crowds.

    A crowd box prevents both targets and false alarms of its category. All are counted as skipped.
    """
    instances = image.instances
    reasons: dict[int, str] = {}
    for index, instance in enumerate(instances):
        if find_box_error(instance.box, *size):
            instances[index] = instance._replace(box=clip_box(instance.box, *size))
            if not _compute_area(instances[index].box):
                reasons[index] = 'box outside the image'
        if instance.is_crowd:
            reasons[index] = 'box marked iscrowd'
    for first, second in _find_duplicate_pairs(instances):
        if instances[first].category != instances[second].category:
            reasons[first] = reasons[second] = 'box of an object with two categories'
        else:
            reasons.setdefault(second, _DUPLICATE_BOX)
    image.instances = [
        instance._replace(is_crowd=True) if index in reasons else instance
        for index, instance in enumerate(instances)
        if reasons.get(index) != _DUPLICATE_BOX
    ]
    for index, reason in reasons.items():
        summary.add_skipped(reason, image.file_name, instances[index].category)


def _has_same_labels(first: AnnotatedImage, second: AnnotatedImage) -> bool:
    instances = first.instances + second.instances
    matched = {
        index
        for index, instance in enumerate(instances)
        if instance.is_crowd or not _compute_area(instance.box)
    }
    for i, j in _find_duplicate_pairs(instances):
        if i < len(first.instances) <= j and instances[i].category == instances[j].category:
            matched |= {i, j}
    first_labels, second_labels = (
        {(instance.category, instance.is_crowd) for instance in image.instances}
        for image in (first, second)
    )
    return len(matched) == len(instances) and first_labels == second_labels


def _find_duplicate_pairs(instances: list[Instance]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs (i < j) of non-crowd boxes whose IoU exceeds the threshold.

    A sweep line moves from left to right, so only boxes with a similar corner are compared.
    """
    boxes = sorted((item.box, index) for index, item in enumerate(instances) if not item.is_crowd)
    active: list[tuple[float, float, int]] = []  # sorted (y1, largest x1 of a duplicate, index)
    for box, index in boxes:
        x1, y1, x2, y2 = box
        margin = (1 / _DUPLICATE_IOU_THRESHOLD - 1) * (y2 - y1)
        window = slice(bisect(active, (y1 - margin,)), bisect(active, (y1 + margin, math.inf)))
        active[window] = neighbors = [entry for entry in active[window] if entry[1] >= x1]
        for _, _, other_index in neighbors:
            if compute_box_iou(box, instances[other_index].box) > _DUPLICATE_IOU_THRESHOLD:
                yield min(index, other_index), max(index, other_index)
        insort(active, (y1, x1 + (1 - _DUPLICATE_IOU_THRESHOLD) * (x2 - x1), index))


def _compute_area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)
