"""EXIF orientation. Records use upright coordinates, but some annotation tools ignore the tag."""

from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from irvg_mm.converters.detection.annotations import Export
from irvg_mm.errors import InputError
from irvg_mm.records.coco import AnnotatedImage
from irvg_mm.records.photos import decode_image
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.text import quote_value

_EDGE_TOLERANCE = 1  # pixels
_MAX_OUTLIER_FRACTION = 0.1
# The orientations that need each operation, in this order, to make the stored image upright.
_TRANSPOSED, _FLIPPED_X, _FLIPPED_Y = {5, 6, 7, 8}, {2, 3, 6, 7}, {3, 4, 7, 8}


class _ImageHeader(NamedTuple):
    stored_size: tuple[int, int]
    orientation: int

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.orientation in _TRANSPOSED else self.stored_size


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of the image at `path` after its EXIF orientation is applied."""
    header = _read_header(path)
    return header.upright_size if header else decode_image(path, 1)[1:]


def apply_exif_orientation(export: Export) -> None:
    """Transform the boxes of `export` to upright coordinates if they were drawn on stored pixels.

    One tool drew them all, so this is decided once. The evidence is the boxes that fit only one
    way, and declared upright sizes. A declared stored size counts only without other evidence,
    since a script may have added it.
    """
    tagged: list[tuple[AnnotatedImage, _ImageHeader]] = []
    upright, stored, declares_stored_size = list[str](), list[str](), False
    for image in export.images:
        header = _read_header(path) if (path := export.get_image_path(image)) else None
        if not header or header.orientation not in _TRANSPOSED | _FLIPPED_X | _FLIPPED_Y:
            continue
        sizes, size = (header.stored_size, header.upright_size), (image.width, image.height)
        if all(size) and size not in sizes:
            continue  # The mismatch is reported when the image is decoded.
        tagged.append((image, header))
        if header.stored_size != header.upright_size:
            declares_stored_size |= size == header.stored_size
            fits_stored, fits_upright = (_fits_size(image, candidate) for candidate in sizes)
            if image.instances and (size == header.upright_size or fits_upright > fits_stored):
                upright.append(image.file_name)
            elif fits_stored > fits_upright:
                stored.append(image.file_name)
    minority_count, majority_count = sorted((len(stored), len(upright)))
    if minority_count > _MAX_OUTLIER_FRACTION * majority_count:
        raise InputError(
            f'{export.source}: {quote_value(upright[0])} was labeled with its EXIF orientation, '
            f'and {quote_value(stored[0])} without it; convert the labels of each tool separately'
        )
    is_stored = len(stored) > len(upright) if majority_count else declares_stored_size
    for image, header in tagged:
        image.width, image.height = header.upright_size
        for index, instance in enumerate(image.instances if is_stored else ()):
            image.instances[index] = instance._replace(box=_transform_box(instance.box, header))
    if is_stored:
        note = 'images were labeled without their EXIF orientation; their boxes were transformed'
        export.summary.notes.append(f'{len(tagged):,} {note}')


def _read_header(path: Path) -> _ImageHeader | None:
    """Return the header of `path`, or None if its orientation is unknown without decoding."""
    try:
        with Image.open(path, formats=('JPEG', 'WEBP', 'PNG', 'AVIF')) as image:
            if image.format == 'PNG' and 'exif' not in image.info:
                return None
            return _ImageHeader(image.size, int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except Exception:  # If the file is invalid, decoding it reports the reason.
        return None


def _fits_size(image: AnnotatedImage, size: tuple[int, int]) -> bool:
    max_x, max_y = (length + _EDGE_TOLERANCE for length in size)
    return all(item.box[2] <= max_x and item.box[3] <= max_y for item in image.instances)


def _transform_box(box: Box, header: _ImageHeader) -> Box:
    (x1, y1, x2, y2), (width, height) = box, header.upright_size
    if header.orientation in _TRANSPOSED:
        x1, y1, x2, y2 = y1, x1, y2, x2
    # Rounding removes floating-point error.
    if header.orientation in _FLIPPED_X:
        x1, x2 = round(width - x2, 10), round(width - x1, 10)
    if header.orientation in _FLIPPED_Y:
        y1, y2 = round(height - y2, 10), round(height - y1, 10)
    return x1, y1, x2, y2
