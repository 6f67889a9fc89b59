"""Flickr30k Entities: one record per phrase, with the box that encloses all of its boxes."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element

from irvg_mm.converters.base import Conversion, Row, SkippedItem, make_row
from irvg_mm.converters.readers import read_lines, read_xml, wrap_schema_errors
from irvg_mm.converters.splits import select_benchmark_split
from irvg_mm.errors import InputError

_PHRASE = re.compile(r'\[/EN#(\d+)/[^\s\[\]]* ([^\[\]]*)\]')  # [/EN#entity_id/type text]
_SCHEMA = 'an annotation with a size, and objects whose bndbox has xmin, ymin, xmax and ymax'


def convert(source: Path, output: Path, split: str | None = None) -> Conversion:
    """Convert one `split` of the directory `source`, which has Sentences/ and Annotations/."""
    if not ((source / 'Sentences').is_dir() and (source / 'Annotations').is_dir()):
        raise InputError(f'{source}: expected Sentences/ and Annotations/; unzip annotations.zip')
    paths = (source / f'{name}.txt' for name in ('train', 'val', 'test'))
    split_files = {path.stem: path for path in paths if path.is_file()}
    if split_files:
        split, selected_splits = select_benchmark_split(split_files, split, source, output)
        lines = (line for name in sorted(selected_splits) for line in read_lines(split_files[name]))
        image_ids = [image_id for line in lines for image_id in line.split()]
    elif split in (None, 'all'):
        split, image_ids = 'all', sorted(path.stem for path in source.glob('Sentences/[!.]*.txt'))
    else:
        raise InputError(f'{source}: --split needs train.txt, val.txt or test.txt in it')
    pairs = [(source / f'Sentences/{i}.txt', source / f'Annotations/{i}.xml') for i in image_ids]
    rows = (row for pair in pairs for row in _iter_image_rows(*pair))
    inputs = [*split_files.values(), *(path for pair in pairs for path in pair)]
    return Conversion(rows, ('flickr30k', split), inputs)


def _iter_image_rows(sentences_path: Path, annotation_path: Path) -> Iterator[Row]:
    phrases = _PHRASE.findall('\n'.join(read_lines(sentences_path)))
    image, root = f'{sentences_path.stem}.jpg', read_xml(annotation_path)
    with wrap_schema_errors(annotation_path, _SCHEMA):
        size = [float(root.findtext(f'size/{tag}', '')) for tag in ('width', 'height')]
        boxes = _merge_entity_boxes(root)
        for entity_id, text in phrases:
            if entity_id in boxes:
                yield make_row(image, text, [boxes[entity_id]], *size)
            else:
                # A scene or an entity without a box may be visible, so it is not an absent target.
                yield SkippedItem('phrase without a box', image, text)


def _merge_entity_boxes(root: Element) -> dict[str, list[float]]:
    boxes: dict[str, list[float]] = {}
    for element in root.iterfind('object'):
        for name, bndbox in product(element.iterfind('name'), element.iterfind('bndbox')):
            box = [float(bndbox.findtext(tag, '')) for tag in ('xmin', 'ymin', 'xmax', 'ymax')]
            entity_id = (name.text or '').strip()
            merged = boxes.get(entity_id, box)
            boxes[entity_id] = [*map(min, merged[:2], box[:2]), *map(max, merged[2:], box[2:])]
    return boxes
