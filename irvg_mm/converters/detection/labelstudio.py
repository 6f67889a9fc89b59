"""Label Studio JSON and JSON-MIN, whose coordinates are percentages of the image size."""

import math
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Unpack
from urllib.parse import unquote

from irvg_mm.converters.base import Conversion
from irvg_mm.converters.detection.annotations import Export, Shape
from irvg_mm.converters.detection.expressions import DetectionOptions, describe
from irvg_mm.converters.detection.orientation import read_upright_size
from irvg_mm.converters.image_lookup import DirectoryIndex
from irvg_mm.converters.readers import (
    Entry,
    parse_entries,
    parse_number,
    parse_size,
    wrap_schema_errors,
)
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage, load_json
from irvg_mm.records.photos import IMAGE_SUFFIXES
from irvg_mm.utils.boxes import Box, enclose_ellipse, enclose_points
from irvg_mm.utils.text import quote_value

_SCHEMA = 'a Label Studio JSON or JSON-MIN task with images and their regions'
_GEOMETRY_KEYS = ('x', 'y', 'width', 'height', 'points', 'rle', 'vertices', 'imageDataURL')

#: The priority (ground_truth, updated_at) and the JSON-MIN results of one annotator on one image.
type _Annotation = tuple[tuple[bool, str], list[Entry]]


def convert(source: Path, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Convert `source`, a JSON file or a directory of them, using one annotation per image."""
    paths = DirectoryIndex().list_paths(source, '.json') if source.is_dir() else [source]
    annotations_by_image = defaultdict[str, list[_Annotation]](list)
    for path in paths:
        document = load_json(path)
        tasks = document if isinstance(document, list) else [document]
        for name, annotations in parse_entries(tasks, _parse_task, path, _SCHEMA):
            annotations_by_image[name] += annotations
    if not annotations_by_image:
        raise InputError(f'{source}: the export contains no task; expected {_SCHEMA}')
    export = Export(source, paths[0].parent, inputs=paths)
    export.find_image_files(annotations_by_image, paths[0], options.get('image_root'))
    incomplete_images, possible_tags = [], list[tuple[AnnotatedImage, str]]()
    for name, annotations in annotations_by_image.items():
        if not annotations:
            export.summary.add_skipped('image without a submitted annotation', name)
            continue
        *superseded, (_, results) = sorted(annotations, key=itemgetter(0))
        for _ in superseded:
            export.summary.add_skipped('superseded annotation', name)
        with wrap_schema_errors(f'{source}: the task of {quote_value(name)}', _SCHEMA):
            size = _find_image_size(name, results, export)
            image, shapes = AnnotatedImage(name, *size, id=name), list[Shape]()
            regions = defaultdict[object, list[Entry]](list)
            for result in results:  # A region has one result per control tag. JSON-MIN has no IDs.
                regions[result.get('id') or _get_geometry(result)].append(result)
            for region in regions.values():
                geometry, labels = next(filter(_get_geometry, region), {}), _get_labels(region)
                box = _parse_box(geometry, *size)
                shapes += (Shape(label, box, is_tag=not geometry) for label in labels)
                if geometry and not labels:
                    incomplete_images.append(image)
                    export.summary.add_skipped('shape without a category', name)
            export.add_image(image, shapes)
            strings = {string for result in results for string in result.get('strings', ())}
            possible_tags += ((image, tag) for tag in sorted(strings - {s.label for s in shapes}))
    all_categories = frozenset(export.categories)
    for image, tag in possible_tags:
        if tag in all_categories:
            image.not_exhaustive |= {tag}
            export.summary.add_skipped('tag without a box', image.file_name, tag)
    for image in incomplete_images:
        image.not_exhaustive = all_categories
    return describe(export, output, **options)


def _parse_task(task: Entry) -> Iterator[tuple[str, list[_Annotation]]]:
    if isinstance(data := task.get('data'), dict):  # JSON
        entries = [
            (entry, [item | item['value'] for item in entry['result'] if 'value' in item])
            for entry in task.get('annotations', task.get('completions')) or []
            if not (entry.get('was_cancelled') or entry.get('skipped'))
        ]
    else:  # JSON-MIN
        data, lists = task, (value for value in task.values() if isinstance(value, list))
        results = [item for items in lists for item in items if isinstance(item, dict)]
        is_submitted = (results or task.get('annotation_id')) and not task.get('was_cancelled')
        # An image-level choice is stored like task data: as a string, or as {"choices": [...]}.
        results += [v for v in task.values() if isinstance(v, dict) and 'choices' in v]
        results.append({'strings': [value for value in task.values() if isinstance(value, str)]})
        entries = [(task, results)] if is_submitted else []
    all_results = [result for _, results in entries for result in results]
    images = _list_images(data, {r.get('to_name') for r in all_results if _get_geometry(r)})
    list_keys = [key for key, index in images if index == 0]
    for result in all_results:
        index = result.get('item_index')  # The index in the list of a multi-page Image tag
        key = list_keys[0] if index is not None and len(list_keys) == 1 else result.get('to_name')
        result['image'] = images.get((key, index))
        if not result['image'] and len(images) > 1 and _get_geometry(result):
            raise InputError(
                f'the task has {len(images)} images, but the to_name of a region, '
                f'{result.get("to_name")!r}, identifies none of them'
            )
    for name in dict.fromkeys(images.values()):
        annotations = [
            (_get_priority(entry), [item for item in results if item['image'] in (name, None)])
            for entry, results in entries
        ]
        # An additional image without regions, such as a thumbnail, may not have been shown.
        yield name, annotations if len(images) == 1 or any(map(itemgetter(1), annotations)) else []


def _get_priority(entry: Entry) -> tuple[bool, str]:
    return bool(entry.get('ground_truth')), str(entry.get('updated_at') or '')


def _list_images(data: Entry, image_keys: set[object]) -> dict[tuple[object, object], str]:
    """Return the image paths in `data` by (key, list index). `image_keys` need no suffix."""
    images: dict[tuple[object, object], str] = {}
    for key, value in data.items():
        for index, name in enumerate(value) if isinstance(value, list) else [(None, value)]:
            parts = unquote(name).lower().split('?') if isinstance(name, str) else []
            is_image = any(
                key in ('image', *image_keys) or part.endswith(IMAGE_SUFFIXES) for part in parts
            )
            # A key such as "original_filename" repeats the end of the path.
            if is_image and not str(data.get('image')).endswith((f'/{name}', f'-{name}')):
                images[key, index] = name
    if not images:
        raise InputError(f'no image path was found; expected {_SCHEMA}')
    return images


def _get_geometry(result: Entry) -> str:
    return ','.join(repr(result[key]) for key in _GEOMETRY_KEYS if key in result)


def _find_image_size(name: str, results: list[Entry], export: Export) -> tuple[int, int]:
    """Return the (width, height) of the image `name`, or (0, 0) if it will be skipped."""
    for result in results:
        width, height = parse_size(map(result.get, ('original_width', 'original_height')))
        if width and height and width * height > 1:  # An image that had not loaded yet is 1x1.
            return width, height
    if not export.image_files and any(map(_get_geometry, results)):
        raise InputError(
            f'the task has no original_width, and its image {name} was not found; pass --image-root'
        )
    return read_upright_size(file.path) if (file := export.image_files.get(name)) else (0, 0)


def _get_labels(region: list[Entry]) -> list[str]:
    """Return the labels of `region`. Only without any do its choices or taxonomy name its class."""
    for suffixes in ('labels', ('choices', 'taxonomy')):
        values = [value for item in region for key, value in item.items() if key.endswith(suffixes)]
        labels = [label for v in values for label in (v if isinstance(v, list) else [v])]
        if labels:  # A taxonomy label is a path from the root.
            return [label[-1] if isinstance(label, list) else label for label in labels]
    return []


def _parse_box(region: Entry, image_width: int, image_height: int) -> Box | None:
    def convert_to_pixels(x: object, y: object) -> tuple[float, float]:
        return parse_number(x) * image_width / 100, parse_number(y) * image_height / 100

    degrees = parse_number(region.get('rotation') or 0)
    if 'points' in region:
        points = (convert_to_pixels(x, y) for x, y in region['points'])
        return enclose_points([value for point in points for value in point])
    if 'radiusX' in region:
        radii = convert_to_pixels(region['radiusX'], region['radiusY'])
        # Label Studio documents (x, y) as the top left corner, but draws it as the center.
        return enclose_ellipse(*convert_to_pixels(region['x'], region['y']), *radii, degrees)
    if 'height' not in region:  # a keypoint or a brush mask
        return None
    # A rectangle rotates clockwise about its top left corner, in pixel coordinates.
    x, y = convert_to_pixels(region['x'], region['y'])
    width, height = convert_to_pixels(region['width'], region['height'])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = ((0, 0), (0, height), (width, 0), (width, height))
    corners = ((x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in offsets)
    return enclose_points([value for corner in corners for value in corner])
