"""The annotation formats of the RefCOCO family: refer, gRefCOCO, TransVG, MDETR and MiniGPT-v2."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irvg_mm.converters.base import Conversion, Row, SkippedItem, make_row, parse_xywh_box
from irvg_mm.converters.readers import Entry, parse_entries, require_list, wrap_schema_errors
from irvg_mm.converters.safe_pickle import read_pickle
from irvg_mm.converters.splits import select_benchmark_split
from irvg_mm.errors import InputError
from irvg_mm.records.coco import load_json
from irvg_mm.records.schema import parse_string
from irvg_mm.utils.text import quote_value

if TYPE_CHECKING:
    from pycocotools.coco import COCO

_NO_TARGET_ID = -1  # gRefCOCO's annotation ID and category ID for an absent target
_COCO_NAME = re.compile(r'(COCO_[a-z]+2014_\d{12})(?:_\d+)?(?:\.jpg)?')
_TRANSVG_DATASETS = {
    'unc': 'refcoco',
    'unc+': 'refcoco+',
    'gref': 'refcocog-google',
    'gref_umd': 'refcocog-umd',
    'referit': 'referit',
    'flickr': 'flickr30k',
}
_TRANSVG_XYXY_DATASETS = ('referit', 'flickr')  # The others use xywh.


def parse_coco_name(name: str) -> str | None:
    """Return the COCO 2014 file name in `name`, without any appended object ID, or None."""
    match = _COCO_NAME.fullmatch(name)
    return f'{match[1]}.jpg' if match else None


def convert_refer(
    source: Path, output: Path, split: str | None = None, instances: str | None = None
) -> Conversion:
    """Convert one `split` of the refer toolkit's refs(*).p, whose boxes are in `instances`."""
    path = _find_refs_file(source, 'refs(*).p')
    dataset_by_file_name = {
        # RefCOCO, RefCOCO+ and RefCLEF share this file name, and differ by directory.
        'refs(unc).p': path.absolute().parent.name.lower(),
        'refs(umd).p': 'refcocog-umd',
        'refs(berkeley).p': 'referit',
    }
    dataset = dataset_by_file_name.get(path.name, '')
    return _convert_refs(read_pickle(path), dataset, path, output, split, instances)


def convert_grefs(
    source: Path, output: Path, split: str | None = None, instances: str | None = None
) -> Conversion:
    """Convert one `split` of gRefCOCO's grefs(*).json, whose boxes are in `instances`."""
    path = _find_refs_file(source, 'grefs(*).json')
    return _convert_refs(load_json(path), 'grefcoco', path, output, split, instances)


def _find_refs_file(source: Path, pattern: str) -> Path:
    paths = sorted(source.glob(pattern)) if source.is_dir() else [source]
    if len(paths) != 1:
        names = ' and '.join(path.name for path in paths) or f'no {pattern}'
        raise InputError(f'{source}: the directory contains {names}; pass the file to convert')
    return paths[0]


def _convert_refs(
    document: object,
    dataset: str,
    path: Path,
    output: Path,
    split: str | None,
    instances: str | None,
) -> Conversion:
    schema = 'a ref with split, image_id, ann_id and sentences'
    refs = require_list(document, path, schema)
    ref_splits = parse_entries(
        refs, lambda ref: [parse_string({'split': ref['split']}, 'split')], path, schema
    )
    split, selected_splits = select_benchmark_split(ref_splits, split, path, output)
    instances_path = Path(instances) if instances else path.with_name('instances.json')
    if not instances_path.exists():
        raise InputError(f'{instances_path}: no such file; pass its path with --instances')

    def get_entry(entries: dict[Any, Any], key: str, entry_id: object) -> Entry:
        if entry_id not in entries:
            raise InputError(
                f'{key} {quote_value(entry_id)} is not in {instances_path}, which may belong to '
                'another dataset'
            )
        return entries[entry_id]

    def parse_ref(ref: Entry, coco: 'COCO') -> Iterator[Row]:
        if ref['split'] not in selected_splits:
            return
        # The ref's file_name has an object ID appended, so the image entry's is used.
        image = get_entry(coco.imgs, 'image_id', ref['image_id'])
        is_grefcoco = isinstance(ref['ann_id'], list)
        ann_ids = ref['ann_id'] if is_grefcoco else [ref['ann_id']]
        targets = [get_entry(coco.anns, 'ann_id', i) for i in ann_ids if i != _NO_TARGET_ID]
        # gRefCOCO's loader drops crowd boxes, and refer's keeps them.
        boxes = [
            parse_xywh_box(target['bbox'])
            for target in targets
            if not (is_grefcoco and target.get('iscrowd'))
        ]
        file_name, size = image['file_name'], (image.get('width'), image.get('height'))
        for sentence in ref['sentences']:
            if targets and not boxes:
                yield SkippedItem('only a crowd as target', file_name, sentence['sent'])
            else:
                yield make_row(file_name, sentence['sent'], boxes, *size)

    def iter_rows() -> Iterator[Row]:
        coco = _load_coco_index(instances_path)
        yield from parse_entries(refs, lambda ref: parse_ref(ref, coco), path, schema)

    return Conversion(iter_rows(), (dataset, split), inputs=(path, instances_path))


def convert_transvg(source: Path, output: Path, dataset: str | None = None) -> Conversion:
    """Convert a .pth split of TransVG, ReSC or VLTVG.

    `dataset` determines the box format, and defaults to the prefix of the name of `source`.
    """
    prefix, _, split = source.stem.rpartition('_')
    name = (dataset or prefix).lower()
    if name not in _TRANSVG_DATASETS:
        reason = f'unknown dataset {quote_value(dataset)}' if dataset else 'no dataset in its name'
        raise InputError(f'{source}: {reason}; --dataset accepts {", ".join(_TRANSVG_DATASETS)}')
    fields = 'image, box, phrase' if name == 'flickr' else 'image, mask, box, text, attributes'
    schema = f'a row of {name}: ({fields})'

    def parse_row(row: Sequence[Any]) -> list[Row]:
        if name == 'flickr':
            image, box, text = row
        else:
            image, _mask, box, text, _attributes = row
        box_xyxy = box if name in _TRANSVG_XYXY_DATASETS else parse_xywh_box(box)
        return [make_row(image, text, [box_xyxy])]

    entries = require_list(read_pickle(source), source, schema)
    rows = parse_entries(entries, parse_row, source, schema)
    return Conversion(rows, (_TRANSVG_DATASETS[name], split))


def convert_mdetr(source: Path, output: Path) -> Conversion:
    """Convert an MDETR file, which is COCO JSON with one image entry per expression."""
    coco = _load_coco_index(source)
    for image_id in coco.imgToAnns.keys() - coco.imgs.keys():  # Its target would count as absent.
        raise InputError(f'{source}: no image has the image_id {quote_value(image_id)}')

    def parse_image(entry: Entry) -> list[Row]:
        image, text = entry['file_name'], entry['caption']
        annotations = coco.imgToAnns[entry['id']]
        targets = [target for target in annotations if target.get('category_id') != _NO_TARGET_ID]
        spans = [target.get('tokens_positive') for target in targets]
        if entry.get('dataset_name') == 'flickr' or any(span != spans[0] for span in spans):
            return [SkippedItem('caption whose boxes belong to its phrases', image, text)]
        boxes = [parse_xywh_box(target['bbox']) for target in targets]
        return [make_row(image, text, boxes, entry.get('width'), entry.get('height'))]

    schema = 'an image with file_name and caption, whose annotations have a bbox'
    rows = parse_entries(coco.dataset['images'], parse_image, source, schema)
    return Conversion(rows, _parse_benchmark_name(source))


def convert_minigpt(source: Path, output: Path) -> Conversion:
    """Convert a MiniGPT-v2 evaluation file, which is a JSON list of expressions."""

    def parse_expression(entry: Entry) -> list[Row]:
        if (image := parse_coco_name(entry['img_id'])) is None:
            raise InputError(
                f'"img_id" must be like COCO_train2014_000000000001_2, '
                f'got {quote_value(entry["img_id"])}'
            )
        boxes = [parse_xywh_box(entry['bbox'])]
        return [make_row(image, entry['sents'], boxes, entry.get('width'), entry.get('height'))]

    schema = 'an object with img_id, sents and bbox [x, y, width, height]'
    entries = require_list(load_json(source), source, schema)
    rows = parse_entries(entries, parse_expression, source, schema)
    return Conversion(rows, _parse_benchmark_name(source))


def _parse_benchmark_name(path: Path) -> tuple[str, str] | None:
    """Return the (dataset, split) in a file name such as finetune_refcoco+_val.json."""
    match = re.fullmatch(r'(?:finetune_)?(refcoco[+g]?)_(\w+)', path.stem)
    return (match[1].replace('refcocog', 'refcocog-umd'), match[2]) if match else None


def _load_coco_index(path: Path) -> 'COCO':
    from pycocotools.coco import COCO

    document, coco = load_json(path), COCO()
    with wrap_schema_errors(path, 'COCO JSON with images and annotations'):
        coco.dataset = {key: document[key] for key in ('images', 'annotations')}
        with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            coco.createIndex()
    return coco
