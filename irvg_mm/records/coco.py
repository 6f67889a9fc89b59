"""Read detection annotations in COCO or LVIS format."""

import json
import math
import unicodedata
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from irvg_mm.errors import InputError
from irvg_mm.records.image_identity import normalize_image_name
from irvg_mm.records.record_table import RecordTable
from irvg_mm.records.schema import MAX_COORDINATE, JsonObject, get_required, is_number, parse_string
from irvg_mm.utils.boxes import Box, clip_box, convert_xywh_to_xyxy, enclose_rotated_box
from irvg_mm.utils.text import quote_value

_Id = float | str
_TRUE_VALUES = (1, '1', 'true', 'True')
_ROTATION_KEYS = ('rotation', 'angle', 'rotation_angle', 'theta')


class Instance(NamedTuple):
    """One annotated object, with COCO's `iscrowd` flag and Pascal VOC's `difficult` flag.

    `box` is in xyxy pixels and may have zero area, as a few of COCO's do.
    """

    category: str
    box: Box
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass(slots=True)
class AnnotatedImage:
    """An image and its detection annotations.

    Attributes:
        not_exhaustive: The categories that have unannotated instances in the image.
        negative_categories: The categories verified to be absent (LVIS). None means every category
            without an instance.
        id: The image's ID in the annotation file, for error messages.
    """

    file_name: str
    width: int | None
    height: int | None
    instances: list[Instance] = field(default_factory=list)
    not_exhaustive: frozenset[str] = frozenset()
    negative_categories: frozenset[str] | None = None
    id: float | str = ''


class CocoFile(NamedTuple):
    """The category names and the images of an annotation file."""

    categories: frozenset[str]
    images: list[AnnotatedImage]


def read_coco(path: str | Path, *, normalize_names: bool = True) -> CocoFile:
    """Read and validate the file at `path`. A rotated box is replaced by its bounding box.

    `normalize_names` applies `normalize_category_name`, which may merge categories.
    """
    document = load_json(path)
    for key in ('images', 'annotations', 'categories'):
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise InputError(f'{path}: not a COCO detection file: expected a list under "{key}"')
    categories: dict[_Id, str] = {}
    images: dict[_Id, AnnotatedImage] = {}
    max_angle_by_key: dict[str, float] = {}

    def add_category(entry: JsonObject) -> None:
        name = parse_string(entry, 'name')
        normalized_name = normalize_category_name(name) if normalize_names else ''
        categories[_parse_unique_id(entry, categories)] = normalized_name or name

    def add_image(entry: JsonObject) -> None:
        width, height = _parse_dimension(entry, 'width'), _parse_dimension(entry, 'height')
        image = AnnotatedImage(_parse_file_name(entry), width, height)
        not_exhaustive = _parse_category_ids(entry, 'not_exhaustive_category_ids', categories)
        image.not_exhaustive = not_exhaustive or frozenset()
        image.negative_categories = _parse_category_ids(entry, 'neg_category_ids', categories)
        image.id = _parse_unique_id(entry, images)
        images[image.id] = image

    def add_instance(entry: JsonObject) -> None:
        category = _resolve_id(entry, 'category_id', categories)
        box, image = _parse_bbox(entry), _resolve_id(entry, 'image_id', images)
        key, degrees = _parse_rotation(entry)
        if degrees:
            max_angle_by_key[key] = max(max_angle_by_key.get(key, 0), abs(degrees))
            box = clip_box(enclose_rotated_box(box, degrees), image.width, image.height)
        # Pascal VOC converters write "ignore" or "difficult"; CVAT stores it under "attributes".
        fields = _get_attributes(entry) | entry
        is_difficult = any(fields.get(key) in _TRUE_VALUES for key in ('ignore', 'difficult'))
        is_crowd = entry.get('iscrowd') in _TRUE_VALUES
        image.instances.append(Instance(category, box, is_crowd, is_difficult))

    handlers = {'categories': add_category, 'images': add_image, 'annotations': add_instance}
    for key, add_entry in handlers.items():
        for entry_number, entry in enumerate(document[key], 1):
            try:
                if not isinstance(entry, dict):
                    raise InputError(f'expected a JSON object, got {quote_value(entry)}')
                add_entry(entry)
            except InputError as error:
                raise error.with_location(f'{path}: entry {entry_number} of "{key}"') from None
    for key, max_angle in max_angle_by_key.items():
        # Only "rotation" is known to be in degrees.
        if key != 'rotation' and max_angle <= math.tau:
            raise InputError(
                f'{path}: the maximum absolute "{key}" is {max_angle:g} (at most 2*pi), '
                'so the angles may be in radians; specify them in degrees as "rotation"'
            )
    return CocoFile(frozenset(categories.values()), list(images.values()))


class InstanceLabels:
    """An index of the categories in each image of the COCO file at `path`, including crowds.

    Images are matched by file name, so equally named images share the union of their categories.
    `get_categories` returns None for an image without instances, since it may be unannotated.

    Attributes:
        categories: All normalized category names of the file.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self.categories, images = read_coco(path)
        self._category_bits = {name: 1 << i for i, name in enumerate(sorted(self.categories))}
        # One bitmask per image minimizes the memory that DataLoader workers copy.
        self._bitmasks: dict[str, int] = {}
        for image in images:
            name = normalize_image_name(image.file_name)
            for instance in image.instances:
                bit = self._category_bits[instance.category]
                self._bitmasks[name] = self._bitmasks.get(name, 0) | bit

    def get_categories(self, image: str) -> frozenset[str] | None:
        """Return the categories in the image at path `image`, or None if it is not listed."""
        bitmask = self._bitmasks.get(normalize_image_name(image))
        if bitmask is None:
            return None
        return frozenset(name for name, bit in self._category_bits.items() if bitmask & bit)

    def count_labeled_images(self, table: RecordTable) -> int:
        """Return how many images of `table` are listed. Raise InputError if none is."""
        names = (
            normalize_image_name(record.image) for record in table.iter_first_record_per_image()
        )
        if not (count := sum(name in self._bitmasks for name in names)):
            raise InputError(
                f'{self.path}: the file lists none of the images of {table[0].source}, '
                f'such as {table[0].image}'
            )
        return count


def normalize_category_name(name: str) -> str:
    """Lowercase `name`, and replace underscores and runs of whitespace with single spaces."""
    return ' '.join(unicodedata.normalize('NFC', name).lower().replace('_', ' ').split())


def load_json(path: str | Path) -> Any:
    """Load the JSON document at `path`, dropping every "segmentation" key to save memory."""
    try:
        return json.loads(Path(path).read_bytes(), object_hook=_drop_segmentation)
    except OSError as error:
        raise InputError(f'{path}: cannot read: {error.strerror or error}') from None
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text; check the file format') from None
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path}: not a valid JSON document: {error}') from None


def _drop_segmentation(entry: JsonObject) -> JsonObject:
    # Polygons make up most of COCO's files, and would take gigabytes as Python floats.
    entry.pop('segmentation', None)
    return entry


def _parse_id(value: object, key: str) -> _Id:
    if is_number(value) or isinstance(value, str):
        return value
    raise InputError(f'"{key}" must be a number or a string, got {quote_value(value)}')


def _parse_unique_id(entry: JsonObject, used_ids: Container[_Id]) -> _Id:
    entry_id = _parse_id(get_required(entry, 'id'), 'id')
    if entry_id in used_ids:
        raise InputError(f'the id {quote_value(entry_id)} is used twice')
    return entry_id


def _resolve_id[Item](entry: JsonObject, key: str, items: Mapping[_Id, Item]) -> Item:
    item_id = _parse_id(get_required(entry, key), key)
    if item_id not in items:
        raise InputError(f'"{key}" is {quote_value(item_id)}, which the file does not list')
    return items[item_id]


def _parse_file_name(entry: JsonObject) -> str:
    if 'file_name' not in entry and 'coco_url' in entry:
        # LVIS has only a URL, which ends in COCO's directory and file name.
        return '/'.join(parse_string(entry, 'coco_url').split('/')[-2:])
    return parse_string(entry, 'file_name').replace('\\', '/')


def _parse_category_ids(
    entry: JsonObject, key: str, categories: Mapping[_Id, str]
) -> frozenset[str] | None:
    values = entry.get(key)
    if values is None:
        return None
    if not isinstance(values, list):
        raise InputError(f'"{key}" must be a list of category ids, got {quote_value(values)}')
    # Ignore unknown IDs: a file filtered by category still has the removed IDs under `key`.
    category_ids = {_parse_id(value, key) for value in values} & categories.keys()
    return frozenset(categories[category_id] for category_id in category_ids)


def _parse_dimension(entry: JsonObject, key: str) -> int | None:
    value = entry.get(key)  # Some annotation tools write 0 for an unknown size.
    return int(value) if is_number(value) and 1 <= value <= MAX_COORDINATE else None


def _get_attributes(entry: JsonObject) -> JsonObject:
    """Return the "attributes" of `entry`, which are an object or a list of names and values."""
    attributes = entry.get('attributes')
    if isinstance(attributes, list):
        pairs = (pair for pair in attributes if isinstance(pair, dict))
        return {str(pair.get('name')): pair.get('value') for pair in pairs}
    return attributes if isinstance(attributes, dict) else {}


def _parse_rotation(entry: JsonObject) -> tuple[str, float]:
    """Return the key and value of a nonzero angle, or ('', 0). CVAT nests it in "attributes"."""
    for fields in (_get_attributes(entry), entry):
        for key, value in fields.items():
            if key.lower() in _ROTATION_KEYS and (is_number(value) or isinstance(value, str)):
                angle = 0.0
                with suppress(ValueError):  # A value such as "front" is a custom attribute.
                    angle = float(str(value))
                if not math.isfinite(angle):
                    raise InputError(
                        f'"{key}" must be a number of degrees, got {quote_value(value)}'
                    )
                if angle:
                    return key.lower(), angle
    return '', 0


def _parse_bbox(entry: JsonObject) -> Box:
    value = get_required(entry, 'bbox')
    numbers = value if isinstance(value, list) else []
    if len(numbers) == 5:
        raise InputError(
            f'"bbox" {quote_value(value)} has five numbers, which tools interpret differently; '
            'specify the unrotated [x, y, width, height], and "rotation" in degrees'
        )
    if len(numbers) != 4 or not all(is_number(n) and abs(n) <= MAX_COORDINATE for n in numbers):
        raise InputError(
            f'"bbox" must be four numbers [x, y, width, height], got {quote_value(value)}'
        )
    x, y, width, height = map(float, numbers)
    if width < 0 or height < 0:
        raise InputError(f'"bbox" {quote_value(value)} has a negative width or height')
    return convert_xywh_to_xyxy(x, y, width, height)
