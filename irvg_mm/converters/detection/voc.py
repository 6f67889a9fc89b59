"""Pascal VOC: one XML file per image, in the layouts of the devkit, labelImg, CVAT and Roboflow."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Unpack
from xml.etree.ElementTree import Element

from irvg_mm.converters.base import Conversion
from irvg_mm.converters.detection.annotations import Export, Shape
from irvg_mm.converters.detection.expressions import DetectionOptions, describe
from irvg_mm.converters.image_lookup import ImageMatcher, NameMap, list_files
from irvg_mm.converters.readers import (
    parse_number,
    parse_size,
    read_lines,
    read_xml,
    wrap_schema_errors,
)
from irvg_mm.converters.splits import infer_directory_split
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage
from irvg_mm.records.photos import IMAGE_SUFFIXES
from irvg_mm.utils.boxes import Box, enclose_points, enclose_rotated_box

_SCHEMA = 'objects with a name, and a bndbox with xmin, ymin, xmax and ymax'
# A line of a classification list such as cat_train.txt, which does not define a split.
_CLASSIFICATION_LINE = re.compile(r'\S+\s+(?:-1|0|1)')


def convert(source: Path, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Convert `source`: a directory, one XML file, or a list in ImageSets that sets `split`."""
    resolved, split = source.resolve(), options.get('split')
    if dataset_root := _get_image_set_root(resolved):
        resolved, split = dataset_root, split or source.stem
    root = resolved if resolved.is_dir() else resolved.parent
    export, matcher = Export(source, root), ImageMatcher(root, options.get('image_root'))
    export.inputs = list_files([root], '.xml') if resolved.is_dir() else [resolved]
    labels: dict[Path, tuple[AnnotatedImage, list[Shape]]] = {}
    for path in export.inputs:
        if (element := read_xml(path)).tag != 'annotation':
            export.summary.add_skipped('XML file of another format', path.name)
            continue
        with wrap_schema_errors(path, _SCHEMA):
            name = element.findtext('filename', '').strip().replace('\\', '/')
            size = parse_size(map(element.findtext, ('size/width', 'size/height')))
            image = AnnotatedImage(name or path.stem, *size, id=path.name)
            labels[path] = image, list(_parse_objects(element, export))
            for part in element.iterfind('object/part'):
                export.summary.add_skipped('part of an object', path.name, part.findtext('name'))
            full_name = element.findtext('path', '').strip().replace('\\', '/')  # labelImg
            matcher.match_image(path, full_name if full_name.endswith(f'/{name}') else name)
    if not labels:
        raise InputError(f'{source}: no Pascal VOC file was found; expected the root <annotation>')
    paths = list(labels)
    if resolved.is_dir():
        search_root = root.parent if root.name.lower() == 'annotations' else root
        image_set_paths = list(filter(_get_image_set_root, list_files([search_root], '.txt')))
        export.inputs += image_set_paths
        get_splits = partial(_get_splits, _read_image_sets(image_set_paths), root)
        paths = export.select_label_files(matcher, get_splits, split)
    # The devkit uses 1-based pixel indices. A coordinate below 1 reveals a 0-based tool.
    boxes = (shape.box for _, shapes in labels.values() for shape in shapes if shape.box)
    is_one_based = all(min(box) >= 1 for box in boxes)
    for path in paths:
        image, shapes = labels[path]
        shapes = list(map(_convert_to_zero_based, shapes)) if is_one_based else shapes
        export.add_image(image, shapes, matcher.matches[path])
    return describe(export, output, **options)


def _parse_objects(root: Element, export: Export) -> Iterator[Shape]:
    for element in root.iterfind('object'):
        label = export.add_category(element.findtext('name', ''))
        is_difficult = element.findtext('difficult', '').strip().lower() in ('1', 'true')
        shapes = [Shape(label, box, is_difficult=is_difficult) for box in _parse_boxes(element)]
        yield from shapes or [Shape(label, None)]


def _parse_boxes(element: Element) -> Iterator[Box]:
    angles = element.iterfind('.//attribute[name="rotation"]/value')  # CVAT's rotated box
    degrees = next((parse_number(angle.text) for angle in angles), 0)
    for child in element.iterfind('robndbox'):  # roLabelImg's rotated box replaces the bndbox.
        tags = ('cx', 'cy', 'w', 'h', 'angle')
        x, y, width, height, radians = (parse_number(child.findtext(tag)) for tag in tags)
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        yield enclose_rotated_box(box, math.degrees(radians))
    for child in () if element.findall('robndbox') else element.iterfind('bndbox'):
        x1, y1, x2, y2 = (parse_number(child.findtext(t)) for t in ('xmin', 'ymin', 'xmax', 'ymax'))
        yield enclose_rotated_box((x1, y1, x2, y2), degrees if x1 < x2 and y1 < y2 else 0)


def _convert_to_zero_based(shape: Shape) -> Shape:
    """Convert 1-based inclusive pixel indices to coordinates. An invalid box is unchanged."""
    x1, y1, x2, y2 = shape.box or (0, 0, 0, 0)
    if x1 >= x2 or y1 >= y2:
        return shape
    return shape._replace(box=enclose_points((x1 - 1, y1 - 1, x2, y2)))


def _get_image_set_root(path: Path) -> Path | None:
    """Return the dataset root if `path` is a file in ImageSets or ImageSets/Main."""
    directory = path.parent.parent if path.parent.name.lower() == 'main' else path.parent
    return directory.parent if directory.name.lower() == 'imagesets' and path.is_file() else None


def _read_image_sets(paths: list[Path]) -> dict[Path | None, NameMap[str]]:
    """Return the splits of each image ID, by dataset root."""
    pairs = defaultdict[Path | None, list[tuple[str, str]]](list)
    for path in paths:
        lines = [line.replace('\\', '/') for line in read_lines(path) if line]
        if '_' not in path.stem or not all(map(_CLASSIFICATION_LINE.fullmatch, lines)):
            for line in lines:
                has_suffix = line.lower().endswith((*IMAGE_SUFFIXES, '.xml'))
                image_id = Path(line).stem if has_suffix else line
                pairs[_get_image_set_root(path)].append((image_id, path.stem))
    return {dataset_root: NameMap(id_splits) for dataset_root, id_splits in pairs.items()}


def _get_splits(
    image_sets: dict[Path | None, NameMap[str]], root: Path, directory: Path, stem: str
) -> set[str]:
    for ancestor in filter(image_sets.__contains__, (directory, *directory.parents)):
        # An image ID is the path below Annotations/, or only the stem.
        path_id = '/'.join((*directory.relative_to(ancestor).parts[1:], stem))
        find_splits = image_sets[ancestor].find_values
        return set(find_splits(path_id) or find_splits(stem))
    return {infer_directory_split(directory, root)}
