"""Decode images into BGR arrays, and list the images in a directory."""

import io
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from irvg_mm.errors import InputError

ImageSource = str | Path | bytes | Image.Image

MAX_PIXELS = 175_000_000

# Only formats that Pillow decodes itself. For others, such as EPS, it runs external programs.
_SUFFIXES_BY_FORMAT = {
    'JPEG': ('.jpg', '.jpeg', '.jpe', '.jfif'),
    'PNG': ('.png',),
    'WEBP': ('.webp',),
    'AVIF': ('.avif',),
    'BMP': ('.bmp',),
    'GIF': ('.gif',),
    'TIFF': ('.tif', '.tiff'),
    'PPM': ('.ppm', '.pgm'),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in _SUFFIXES_BY_FORMAT.values() for suffix in suffixes)
HEIC_SUFFIXES = ('.heic', '.heif', '.hif')
# Matches the brands in the `ftyp` box, because HEIC files from phones are often named .jpg.
_HEIC_HEADER = re.compile(rb'.{4}ftyp(?:.{4})*?he[iv][cxms]', re.DOTALL)

# ImageOps.exif_transpose also rewrites the metadata, and fails on malformed unrelated tags.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)

# Cameras store 10, 12 or 14 bits in 16-bit samples without recording the bit depth.
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_VALUES_PER_HOT_PIXEL = 1000
_NEIGHBORHOOD = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
_SWAPPED_BYTE_ORDER = {'B': 'L', 'L': 'B', 'N': 'B' if sys.byteorder == 'little' else 'L'}
_RGB16_RAW_MODES = {f'{mode};16{order}' for mode in ('RGB', 'RGBA') for order in 'BLN'}

# Pillow warns above 89 megapixels, which phone cameras exceed. MAX_PIXELS is enforced instead.
warnings.filterwarnings('ignore', category=Image.DecompressionBombWarning)


class ImageDecodeError(InputError):
    """An image cannot be decoded. The message is 'name: reason'."""

    @property
    def name(self) -> str | None:
        """The path of the image, or the name that the caller gave it."""
        return self.location


class DecodedImage(NamedTuple):
    """(H, W, 3) uint8 BGR `pixels`, possibly downscaled, and the full size that boxes refer to."""

    pixels: np.ndarray
    width: int
    height: int

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Self:
        """Wrap full-resolution `pixels`."""
        return cls(pixels, pixels.shape[1], pixels.shape[0])


def read_photo(source: ImageSource) -> np.ndarray:
    """Decode an image, apply its EXIF orientation, and composite transparency over white.

    Args:
        source: A path, the contents of an image file, or a PIL image, which is not modified.

    Returns:
        A contiguous (H, W, 3) uint8 array in BGR order.

    Raises:
        ImageDecodeError: If the image is missing, corrupt, too large or in an unsupported format.
    """
    return decode_image(source, None).pixels


def decode_image(
    source: ImageSource, min_long_side: int | None, name: str | None = None
) -> DecodedImage:
    """Like `read_photo`, but decode a JPEG file at the smallest scale that has `min_long_side`.

    An error calls the image `name`, by default its path.
    """
    try:
        if isinstance(source, Image.Image):
            return _convert_to_bgr(source, None)
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open('rb') as stream:
            return _convert_to_bgr(_open_image(stream), min_long_side, lambda: _open_image(stream))
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types for corrupt files.
        name = name or _get_source_name(source)
        raise ImageDecodeError(_describe_error(error), location=name) from None


def list_images(directory: Path) -> tuple[list[str], str]:
    """Return the sorted image paths in `directory`, and a note on skipped entries, or ''.

    Hidden files are ignored silently, because operating systems leave them next to images.
    """
    image_paths, other_names = [], []
    counts: Counter[str] = Counter()
    for path in directory.iterdir():
        if path.name.startswith('.'):
            continue
        if path.is_dir():
            counts['directories'] += 1
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            image_paths.append(str(path))
        elif path.suffix.lower() in HEIC_SUFFIXES:
            counts['heic'] += 1
        else:
            other_names.append(path.name)
    example = min(other_names, default='')
    skipped = ', '.join(
        f'{count:,} {singular if count == 1 else plural} ({hint})'
        for count, singular, plural, hint in (
            (counts['heic'], 'HEIC image', 'HEIC images', 'convert to JPEG or PNG'),
            (len(other_names), 'other file', 'other files', f'such as {example!a}'),
            (counts['directories'], 'subdirectory', 'subdirectories', 'pass each separately'),
        )
        if count
    )
    notes = [] if image_paths else ['the directory contains no images']
    notes += [f'skipped {skipped}'] if skipped else []
    return sorted(image_paths), f'{directory}: {"; ".join(notes)}' if notes else ''


@cache
def _get_supported_formats() -> tuple[str, ...]:
    # Older builds of Pillow lack AVIF, and requesting an unavailable format is an error.
    Image.init()
    return tuple(name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN)


def _open_image(stream: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(stream, formats=_get_supported_formats())
    except UnidentifiedImageError:
        stream.seek(0)
        if _HEIC_HEADER.match(stream.read(64)):
            raise InputError('HEIC images are not supported; convert it to JPEG or PNG') from None
        raise


def _get_source_name(source: ImageSource) -> str:
    if isinstance(source, Image.Image):
        return getattr(source, 'filename', '') or '<image>'
    return '<bytes>' if isinstance(source, bytes) else str(source)


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return f'the image is over the limit of {MAX_PIXELS:,} pixels; scale it down'
    if isinstance(error, UnidentifiedImageError):
        return f'corrupt, or not an image in a known format ({", ".join(_get_supported_formats())})'
    if isinstance(error, OSError) and error.strerror:
        return f'cannot read the image: {error.strerror}'
    return f'the image is truncated or corrupt: {" ".join(str(error).split())}'


def _convert_to_bgr(
    image: Image.Image,
    min_long_side: int | None,
    reopen: Callable[[], ImageFile.ImageFile] | None = None,
) -> DecodedImage:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width or not image.height:
        raise InputError(f'the image has no pixels: its size is {image.width}x{image.height}')
    full_size = image.size
    if min_long_side:
        image.draft(None, (min_long_side, 1) if image.width >= image.height else (1, min_long_side))
    is_downscaled = image.size != full_size
    tiles = getattr(image, 'tile', None) or ()  # Only a file that is not loaded yet has tiles.
    is_rgb16 = any(_get_raw_mode(tile[3]) in _RGB16_RAW_MODES for tile in tiles)
    # Load before reading the orientation: loading a TIFF applies the tag and clears it.
    image.load()
    orientation = _get_exif_orientation(image)
    if is_rgb16 and reopen:
        image = _convert_rgb16_to_8_bits(image, reopen())
    image = _convert_to_rgb(image)
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
    buffer = bytearray(image.tobytes('raw', 'BGR'))  # An array over bytes would be read-only.
    pixels = np.frombuffer(buffer, np.uint8).reshape(image.height, image.width, 3)
    if not is_downscaled:
        return DecodedImage.from_array(pixels)
    swaps_axes = orientation in _AXIS_SWAPPING_ORIENTATIONS
    return DecodedImage(pixels, *(full_size[::-1] if swaps_axes else full_size))


def _get_exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Ignore unreadable metadata, as image viewers do.
        return 1


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == 'F':
        raise InputError('floating-point pixels have no defined range; save it with 8 or 16 bits')
    if image.mode.startswith('I'):
        image = _convert_gray16_to_8_bits(image)
    if image.has_transparency_data:
        background = Image.new('RGBA', image.size, 'white')
        image = Image.alpha_composite(background, image.convert('RGBA'))
    return image if image.mode == 'RGB' else image.convert('RGB')


def _convert_gray16_to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale 16-bit grayscale, which `Image.convert` would clip to white."""
    values = np.asarray(image)
    if values.min() < 0 or values.max() > 0xFFFF:
        raise InputError('the pixel values do not fit 16 bits; save it with 8 or 16 bits')
    is_transparent = values == image.info.get('transparency', -1)
    gray = _rescale_to_8_bits(np.where(is_transparent, 0, values))
    gray[is_transparent] = 255
    return Image.fromarray(gray)


def _convert_rgb16_to_8_bits(image: Image.Image, unloaded: ImageFile.ImageFile) -> Image.Image:
    """Rescale 16-bit RGB, of which Pillow has loaded only the high bytes into `image`.

    The low bytes are obtained by decoding `unloaded`, the same file, in the opposite byte order.
    """
    pixels = np.array(image)
    if not _fits_bit_depth(pixels[..., :3], _BIT_DEPTHS[-2] - 8):
        return image  # All 16 bits are in use, so the high bytes are already correct.
    for index, tile in enumerate(unloaded.tile):
        raw_mode = _get_raw_mode(tile[3])
        swapped_mode = raw_mode[:-1] + _SWAPPED_BYTE_ORDER[raw_mode[-1]]
        args = (swapped_mode, *tile[3][1:]) if isinstance(tile[3], tuple) else swapped_mode
        # A tile is a named tuple since Pillow 11, and a plain tuple before.
        unloaded.tile[index] = getattr(tile, '_make', tuple)((*tile[:3], args))  # type: ignore[assignment]
    unloaded.load()
    values = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(unloaded)[..., :3]
    pixels[..., :3] = _rescale_to_8_bits(values)
    return Image.fromarray(pixels)


def _get_raw_mode(tile_args: object) -> str:
    return str(tile_args[0] if isinstance(tile_args, tuple) and tile_args else tile_args)


def _rescale_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale by the smallest bit depth that fits `values`. Hot pixels saturate to white."""
    bit_depth = next(bits for bits in _BIT_DEPTHS if _fits_bit_depth(values, bits))
    return np.minimum(values >> (bit_depth - 8), 255).astype(np.uint8)


def _fits_bit_depth(values: np.ndarray, bits: int) -> bool:
    """Return whether `values` fit in `bits`, except for a few isolated or paired hot pixels."""
    overflow_mask = values > 2**bits - 1
    if np.count_nonzero(overflow_mask) > values.size // _VALUES_PER_HOT_PIXEL:
        return False
    outliers = {(y, x) for y, x, *_ in np.argwhere(overflow_mask).tolist()}
    return all(
        sum((y + dy, x + dx) in outliers for dy, dx in _NEIGHBORHOOD) <= 2 for y, x in outliers
    )
