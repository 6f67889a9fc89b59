"""CVAT XML 1.1, for images or for video."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack
from xml.etree.ElementTree import Element, tostring
from zlib import crc32

from irvg_mm.converters.base import Conversion
from irvg_mm.converters.detection.annotations import Export, Shape
from irvg_mm.converters.detection.expressions import DetectionOptions, describe
from irvg_mm.converters.image_lookup import find_unique_file, get_image_roots
from irvg_mm.converters.readers import parse_number, parse_size, read_xml, wrap_schema_errors
from irvg_mm.converters.splits import DEFAULT_SPLIT, filter_images_by_split
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage
from irvg_mm.utils.boxes import Box, enclose_ellipse, enclose_points, enclose_rotated_box

_SCHEMA = 'CVAT images or tracks whose shapes have a label and coordinates'
_MAX_FRAME_COUNT = 1_000_000
_CUBOID_KEYS = [
    axis + corner + face for face in '12' for corner in ('tl', 'bl', 'tr', 'br') for axis in 'xy'
]


def convert(source: Path, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Convert `source`, an annotations.xml or its directory. `split` selects CVAT subsets."""
    path = find_unique_file(source, ('.xml',), ('annotations',)) if source.is_dir() else source
    if path is None or (root := read_xml(path)).tag != 'annotations':
        raise InputError(f"{source}: expected CVAT's annotations.xml, with the root <annotations>")
    export = Export(source, path.parent, inputs=[path])
    image_root, notes = options.get('image_root'), export.summary.notes
    tasks = root.findall('meta//task') + root.findall('meta/job')
    with wrap_schema_errors(path, _SCHEMA):
        for label in root.iterfind('meta//label'):
            if not label.findtext('parent'):  # The other labels are the points of a skeleton.
                export.add_category(label.findtext('name'))
        video_names = {task.findtext('id'): _make_video_name(root, task) for task in tasks}
        default_name = _make_video_name(root, tasks[0] if len(tasks) == 1 else Element('task'))
        image_roots, frames = get_image_roots(path, image_root), []
        for element in (*root.iterfind('image'), *_iter_video_frames(root, tasks)):
            name, subset = element.attrib['name'], element.get('subset') or DEFAULT_SPLIT
            # A project export has one directory per subset, and names may repeat across subsets.
            has_subset_directory = any((parent / subset).is_dir() for parent in image_roots)
            prefix = f'{subset}/' if has_subset_directory else ''
            name = prefix + name.replace('\\', '/')
            export.video_names[name] = video_names.get(element.get('task_id'), default_name)
            frames.append(((name, element), [subset]))
    export.find_image_files(export.video_names, path, image_root)
    for name, element in filter_images_by_split(frames, options.get('split'), source, notes):
        with wrap_schema_errors(f'{path}: {name}', _SCHEMA):
            size = parse_size(map(element.get, ('width', 'height')))
            shapes = [_parse_shape(child) for child in element if child.get('outside') != '1']
            export.add_image(AnnotatedImage(name, *size, id=element.get('id', '')), shapes)
    return describe(export, output, **options)


def _iter_video_frames(root: Element, tasks: list[Element]) -> Iterator[Element]:
    """Yield an <image> for each frame of the video. CVAT exports the interpolated shapes too."""
    if not (tracks := root.findall('track')):
        return
    if len(task_ids := {track.get('task_id') for track in tracks}) > 1:
        raise InputError(
            f'the tracks belong to {len(task_ids)} videos; export the project as "CVAT for images"'
        )
    shapes_by_frame = defaultdict[int, list[Element]](list)
    for track in tracks:
        for shape in track.iterfind('*[@frame]'):  # A skeleton nests the tracks of its points.
            shape.attrib |= {key: track.get(key, '') for key in ('label', 'group_id')}
            shapes_by_frame[int(shape.attrib['frame'])].append(shape)
    for tag in root.iterfind('tag[@frame]'):
        shapes_by_frame[int(tag.attrib['frame'])].append(tag)
    indices = range(0)
    # With several tasks, track frame numbers are offset from start_frame and stop_frame.
    if len(tasks) == 1:
        start, stop = (int(tasks[0].findtext(tag) or -1) for tag in ('start_frame', 'stop_frame'))
        step = int(tasks[0].findtext('frame_filter', '').removeprefix('step=') or 1)
        if len(indices := range(max(start, 0), stop + 1, step)) > _MAX_FRAME_COUNT:
            raise InputError(
                f'the video has {len(indices):,} frames, over the limit of {_MAX_FRAME_COUNT:,}; '
                'export each job separately'
            )
    meta = next((task for task in tasks if task.findtext('id', '') in task_ids), root)
    size = {tag: meta.findtext(f'.//original_size/{tag}', '') for tag in ('width', 'height')}
    for index in sorted({*indices, *shapes_by_frame}):
        image = Element('image', tracks[0].attrib | size, id=str(index), name=f'frame_{index:06}')
        image.extend(shapes_by_frame[index])
        yield image


def _make_video_name(root: Element, task: Element) -> str:
    """Return a name for the video of `task`, or the empty string if it has separate images.

    Videos often share a file name, so this adds the task's creation time, or else a checksum.
    """
    mode = task.findtext('mode')
    if mode == 'annotation' or not (mode == 'interpolation' or root.findall('track')):
        return ''
    name = task.findtext('source') or root.findtext('meta/source') or task.findtext('name')
    unique_suffix = task.findtext('created') or f'{crc32(tostring(root) + tostring(task)):08x}'
    return f'{name or "video"} ({unique_suffix})'


def _parse_shape(element: Element) -> Shape:
    group_id = None if element.get('group_id') in ('', '0') else element.get('group_id')
    is_difficult = element.findtext('attribute[@name="difficult"]', '').lower() in ('1', 'true')
    box = _parse_box(element)
    return Shape(element.attrib['label'], box, group_id, is_difficult, element.tag == 'tag')


def _parse_box(element: Element) -> Box | None:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(element.attrib[key]) for key in keys]

    degrees = parse_number(element.get('rotation', 0))
    match element.tag:
        case 'box':
            x1, y1, x2, y2 = parse_attributes('xtl', 'ytl', 'xbr', 'ybr')
            return enclose_rotated_box((x1, y1, x2, y2), degrees if x1 < x2 and y1 < y2 else 0)
        case 'ellipse':
            x, y, radius_x, radius_y = parse_attributes('cx', 'cy', 'rx', 'ry')
            return enclose_ellipse(x, y, radius_x, radius_y, degrees)
        case 'mask':
            x, y, width, height = parse_attributes('left', 'top', 'width', 'height')
            return x, y, x + width, y + height
        case 'polygon':
            values = element.attrib['points'].replace(';', ',').split(',')
            return enclose_points([parse_number(value) for value in values])
        case 'cuboid':
            return enclose_points(parse_attributes(*_CUBOID_KEYS))
    return None
