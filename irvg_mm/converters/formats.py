"""The registry of formats and their command-line flags."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from irvg_mm.converters.base import Conversion


class Format(NamedTuple):
    """A format that `irvg convert` reads.

    Attributes:
        entry_point: 'module:function' within this package. The function is called as
            `convert(source, output, **flags)`, with only the flags that the user passed.
        description: The help text.
        flags: The keys of `FLAGS` that the function accepts.
    """

    entry_point: str
    description: str
    flags: tuple[str, ...] = ()

    def load_converter(self) -> Callable[..., 'Conversion']:
        """Import and return the function at `entry_point`."""
        return resolve_name(f'irvg_mm.converters.{self.entry_point}')


_REFS_FLAGS = ('split', 'instances')
_BOX_FLAGS = ('names', 'image_root', 'per_photo', 'partly_labelled', 'boxless_is_empty', 'seed')
_SPLIT_BOX_FLAGS = ('split', *_BOX_FLAGS)

FORMATS = {
    'refer': Format('refcoco:convert_refer', 'refs(*).p, beside instances.json', _REFS_FLAGS),
    'grefs': Format('refcoco:convert_grefs', "gRefCOCO's grefs(*).json, likewise", _REFS_FLAGS),
    'transvg': Format('refcoco:convert_transvg', 'a .pth split of TransVG or VLTVG', ('dataset',)),
    'mdetr': Format('refcoco:convert_mdetr', "MDETR's JSON, such as finetune_refcoco_val.json"),
    'odvg': Format('odvg:convert', "Grounding DINO's ODVG JSON Lines"),
    'minigpt': Format('refcoco:convert_minigpt', "MiniGPT-v2's JSON, such as refcocog_val.json"),
    'flickr30k': Format('flickr30k:convert', 'the Flickr30k Entities directory', ('split',)),
    'parquet': Format(
        'parquet:convert', 'a Hugging Face RefCOCO file or directory', ('split', 'coco_names')
    ),
    'csv': Format('csv:convert', 'a spreadsheet: image, text, x1, y1, x2, y2', ('encoding',)),
    'coco': Format('detection.coco:convert', 'boxes: a COCO detection JSON file', _BOX_FLAGS),
    'voc': Format('detection.voc:convert', 'boxes: a Pascal VOC directory', _SPLIT_BOX_FLAGS),
    'yolo': Format(
        'detection.yolo:convert', 'boxes: a YOLO directory, data.yaml or obj.data', _SPLIT_BOX_FLAGS
    ),
    'cvat': Format(
        'detection.cvat:convert', "boxes: CVAT's annotations.xml or its directory", _SPLIT_BOX_FLAGS
    ),
    'labelme': Format('detection.labelme:convert', 'boxes: a LabelMe directory', _SPLIT_BOX_FLAGS),
    'labelstudio': Format(
        'detection.labelstudio:convert',
        "boxes: Label Studio's JSON or JSON-MIN file, or its directory",
        _BOX_FLAGS,
    ),
}

#: The keyword arguments of `ArgumentParser.add_argument` for each flag.
FLAGS: dict[str, dict[str, Any]] = {
    'split': dict(
        metavar='NAME',
        nargs='+',
        action='extend',
        help='split to convert, such as val, testA or all; default: the stem of --output. Box '
        'formats accept several; default: all but test',
    ),
    'instances': dict(
        metavar='FILE', help='COCO file with the boxes; default: instances.json beside SOURCE'
    ),
    'dataset': dict(
        metavar='NAME',
        help='unc, unc+, gref, gref_umd, referit or flickr; default: inferred from SOURCE',
    ),
    'coco_names': dict(
        action='store_true', help="write COCO's file names instead of extracting the images"
    ),
    'encoding': dict(
        metavar='NAME', help='text encoding, such as cp1252 or utf-16; default: UTF-8'
    ),
    'names': dict(
        metavar='OLD=NEW',
        nargs='+',
        action='extend',
        help='rename a category, such as RBC="red blood cell"',
    ),
    'image_root': dict(
        metavar='DIR',
        type=Path,
        help='image directory; default: the label directory or its images/ subdirectory',
    ),
    'per_photo': dict(
        metavar='N',
        type=int,
        help='maximum single-target expressions per image, plus up to N/3 plurals; default: 12',
    ),
    'partly_labelled': dict(
        metavar='NAME[,NAME]',
        action='append',
        help='categories that have unlabeled objects, or all; default: none',
    ),
    'boxless_is_empty': dict(
        action='store_true',
        help='treat an image without boxes as containing no category; default: skip it',
    ),
    'seed': dict(metavar='N', type=int, help='random seed for sampling expressions; default: 0'),
}
