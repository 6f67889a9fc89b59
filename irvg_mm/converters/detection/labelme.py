"""LabelMe: one JSON file per image, which may embed the image."""

import base64
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Unpack

from irvg_mm.converters.base import Conversion, Row
from irvg_mm.converters.detection.annotations import Export, Shape
from irvg_mm.converters.detection.expressions import DetectionOptions, describe
from irvg_mm.converters.image_lookup import ImageExtractor, ImageMatcher, list_files
from irvg_mm.converters.readers import Entry, parse_number, parse_size, wrap_schema_errors
from irvg_mm.converters.splits import infer_directory_split
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage, load_json
from irvg_mm.utils.boxes import Box, enclose_ellipse, enclose_points

_SCHEMA = 'imagePath, and shapes with a label and points'
_IGNORED_LABELS = ('__ignore__', '_background_')
_BOXLESS_SHAPE_TYPES = ('point', 'points', 'line', 'linestrip')


def convert(source: Path, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Convert `source`, a directory or one JSON file. Embedded images go beside `output`."""
    resolved, extractor = source.resolve(), ImageExtractor(output)
    root = resolved if resolved.is_dir() else resolved.parent
    export, matcher = Export(source, root), ImageMatcher(root, options.get('image_root'))
    export.inputs = list_files([root], '.json') if resolved.is_dir() else [resolved]
    labels: dict[Path, tuple[AnnotatedImage, list[Shape], Path | None]] = {}
    embedded_names: dict[Path, str] = {}
    for path in export.inputs:
        document = load_json(path)
        if not (isinstance(document, dict) and 'shapes' in document):
            export.summary.add_skipped('JSON file of another format', path.name)
            continue
        with wrap_schema_errors(path, _SCHEMA):
            file_name = PureWindowsPath(document.get('imagePath') or path.stem).as_posix()
            image_path = matcher.match_image(path, file_name, prefer_declared=True)
            # An image that only has a matching name is less certain than the embedded one.
            named_path = os.path.normpath(path.parent / file_name).lower()
            is_named = image_path and (matcher.image_root or str(image_path).lower() == named_path)
            if not is_named and (name := extractor.compute_name(_decode_image_data(document))):
                image_path, embedded_names[path] = output.parent / name, name
            size = parse_size(map(document.get, ('imageWidth', 'imageHeight')))
            image = AnnotatedImage(file_name, *size, id=path.name)
            labels[path] = image, list(_parse_shapes(document, export, path)), image_path
    if not labels:
        raise InputError(f'{source}: no LabelMe file was found; expected JSON with {_SCHEMA}')
    paths = list(labels)
    if resolved.is_dir():
        paths = export.select_label_files(
            matcher,
            lambda directory, _: [infer_directory_split(directory, root)],
            options.get('split'),
        )
    for path in paths:
        export.add_image(*labels[path])
    conversion = describe(export, output, **options)

    def iter_rows() -> Iterator[Row]:
        # Extraction is deferred until the caller has validated the output path.
        for path in filter(embedded_names.get, paths):
            extractor.save_image(embedded_names[path], _decode_image_data(load_json(path)))
        yield from conversion.rows

    return replace(conversion, rows=iter_rows(), rollback=extractor.remove_saved_images)


def _decode_image_data(document: Entry) -> bytes:
    return base64.b64decode(document.get('imageData') or '')


def _parse_shapes(document: Entry, export: Export, path: Path) -> Iterator[Shape]:
    for flag, is_set in (document.get('flags') or {}).items():
        if is_set is True and flag not in _IGNORED_LABELS:
            yield Shape(export.add_category(flag), None, is_tag=True)
    for shape in document['shapes']:
        if shape['label'] in _IGNORED_LABELS:
            export.summary.add_skipped('ignored region', path.name, shape['label'])
            continue
        group_id = None if shape.get('group_id') is None else str(shape['group_id'])
        # X-AnyLabeling has a field for it, and LabelMe has custom flags.
        is_difficult = bool(shape.get('difficult') or (shape.get('flags') or {}).get('difficult'))
        yield Shape(export.add_category(shape['label']), _parse_box(shape), group_id, is_difficult)


def _parse_box(shape: Entry) -> Box | None:
    shape_type = shape.get('shape_type')
    if shape_type in _BOXLESS_SHAPE_TYPES or not shape['points']:
        return None
    coordinates = [parse_number(value) for x, y in shape['points'] for value in (x, y)]
    if shape_type == 'circle':  # the center and a point on the circle
        radius = math.dist(coordinates[:2], coordinates[2:])
        return enclose_ellipse(coordinates[0], coordinates[1], radius, radius, 0)
    x1, y1, x2, y2 = enclose_points(coordinates)
    # The two points of a mask are inclusive pixel indices.
    return (x1, y1, x2 + 1, y2 + 1) if shape_type == 'mask' else (x1, y1, x2, y2)
