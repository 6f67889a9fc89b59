"""COCO detection JSON, including LVIS's extensions."""

from pathlib import Path
from typing import Unpack

from irvg_mm.converters.base import Conversion
from irvg_mm.converters.detection.annotations import Export
from irvg_mm.converters.detection.expressions import DetectionOptions, describe
from irvg_mm.records.coco import read_coco


def convert(source: Path, output: Path, **options: Unpack[DetectionOptions]) -> Conversion:
    """Convert the JSON file `source`, whose images are beside it or under `image_root`."""
    categories, images = read_coco(source, normalize_names=False)
    export = Export(source, source.parent, set(categories), images)
    export.find_image_files((i.file_name for i in images), source, options.get('image_root'))
    return describe(export, output, **options)
