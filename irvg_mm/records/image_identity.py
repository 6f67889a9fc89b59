"""Decide whether two records refer to the same image.

`ImageKeyResolver` is the complete rule, and also detects duplicate files. Cheaper approximations:
`resolve_image_path` reads no file contents, `normalize_image_path` makes no disk access, and
`normalize_image_name` ignores the directory.
"""

import hashlib
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from irvg_mm.records.io import photo_path
from irvg_mm.records.schema import Record
from irvg_mm.utils.fileio import is_regular_file

_COCO_FILE_NAME = re.compile(r'(?:coco_)?(?:(?:train|val|test)20\d\d_)?(\d{12}\.jpg)')
_PREFIX_BYTES = 8192  # Enough to distinguish nearly all images
_JPEG_START_OF_IMAGE, _JPEG_END_OF_IMAGE, _JPEG_START_OF_SCAN = b'\xff\xd8', b'\xff\xd9', 0xDA
_JPEG_METADATA_MARKERS = frozenset([*range(0xE0, 0xF0), 0xFE])  # APP0 to APP15, and COM
_PNG_PIXEL_CHUNKS = (b'IHDR', b'PLTE', b'tRNS', b'IDAT')
_WEBP_METADATA_CHUNKS = (b'VP8X', b'ICCP', b'EXIF', b'XMP ')


def normalize_image_name(image: str) -> str:
    """Return the lowercase file name of `image`, which is equal for COCO's 2014 and 2017 names."""
    name = unicodedata.normalize('NFC', image.replace('\\', '/').rpartition('/')[2]).lower()
    match = _COCO_FILE_NAME.fullmatch(name)
    return match[1] if match else name


def normalize_image_path(record: Record, image_root: str | Path | None = None) -> str:
    """Return the normalized absolute path of the image of `record`, without resolving symlinks."""
    return os.path.normpath(photo_path(record, image_root).absolute())


def resolve_image_path(record: Record, image_root: str | Path | None = None) -> str:
    """Return `resolve_file_path` for the image of `record`."""
    return resolve_file_path(record.image, _find_image_file(record, image_root))


def resolve_file_path(image: str, file: Path | None) -> str:
    """Return the real path of `file`, or the normalized `image` path if no file was found."""
    if file:
        return os.path.realpath(file)
    image = posixpath.normpath(image)
    return image if '/' in image else normalize_image_name(image)


class ImageKeyResolver:
    """Maps records to keys that are equal for an image, its aliases and its duplicate files.

    The key is the path of the first such file seen, so only compare keys from the same resolver.
    Duplicates are found by hashing the encoded pixel data, without metadata and without decoding.
    Only a prefix of a file is hashed, unless it collides with that of another file.
    """

    def __init__(self) -> None:
        self._key_by_reference: dict[tuple[str, str, str | Path | None], str] = {}
        self._key_by_path: dict[str, str] = {}
        self._path_by_prefix_hash: dict[bytes, str] = {}
        self._path_by_full_hash: dict[bytes, str] = {}

    def __call__(self, record: Record, image_root: str | Path | None = None) -> str:
        """Return the key of the image of `record`."""
        reference = (record.source, record.image, image_root)
        if reference not in self._key_by_reference:
            file = _find_image_file(record, image_root)
            self._key_by_reference[reference] = self.resolve_file(record.image, file)
        return self._key_by_reference[reference]

    def resolve_file(self, image: str, file: Path | None) -> str:
        """Return the key of `file`, or of the `image` path if no file was found."""
        path = resolve_file_path(image, file)
        if not file or not (prefix_hash := _hash_pixel_data(path, _PREFIX_BYTES)):
            return path
        first_path = self._path_by_prefix_hash.setdefault(prefix_hash, path)
        if first_path == path:
            return path
        for candidate in (first_path, path):
            if candidate not in self._key_by_path:
                key = candidate
                if full_hash := _hash_pixel_data(candidate, None):
                    key = self._path_by_full_hash.setdefault(full_hash, candidate)
                self._key_by_path[candidate] = key
        return self._key_by_path[path]


def find_shared_images(
    first: Iterable[Record],
    second: Iterable[Record],
    first_root: str | Path | None = None,
    second_root: str | Path | None = None,
) -> list[Record]:
    """Return one record of `second` for each of its images that also occurs in `first`."""
    resolve_key = ImageKeyResolver()
    first_keys = {resolve_key(record, first_root) for record in first}
    shared: dict[str, Record] = {}
    for record in second:
        if resolve_key(record, second_root) in first_keys:
            shared.setdefault(normalize_image_path(record, second_root), record)
    return list(shared.values())


def get_relative_directory(directory: Path, output_path: str | Path) -> str:
    """Return `directory` relative to the parent of `output_path`."""
    # Resolve symlinks, because ".." refers to the parent of a symlink's target.
    return os.path.relpath(directory.resolve(), Path(output_path).parent.resolve())


def _find_image_file(record: Record, image_root: str | Path | None) -> Path | None:
    path = photo_path(record, image_root)
    return path if is_regular_file(path) else None


def _hash_pixel_data(path: str, max_bytes: int | None) -> bytes | None:
    """Hash up to `max_bytes` of encoded pixel data. Return None for an empty or unreadable file."""
    data = bytearray()
    try:
        with Path(path).open('rb') as stream:
            for chunk in _iter_pixel_chunks(stream, max_bytes or os.fstat(stream.fileno()).st_size):
                data += chunk
                if max_bytes and len(data) >= max_bytes:
                    break
    except OSError:
        return None
    return hashlib.sha256(data[:max_bytes]).digest() if data else None


def _iter_pixel_chunks(stream: BinaryIO, max_bytes: int) -> Iterator[bytes]:
    """Yield the chunks that determine the pixels, each truncated to `max_bytes`."""
    magic = stream.read(12)
    if magic.startswith(_JPEG_START_OF_IMAGE):
        stream.seek(2)
        while len(header := stream.read(4)) == 4:
            if header[0] != 0xFF or header[1] == _JPEG_START_OF_SCAN:
                break
            length = max(int.from_bytes(header[2:], 'big') - 2, 0)
            is_metadata = header[1] in _JPEG_METADATA_MARKERS
            yield _read_chunk(stream, length, 0 if is_metadata else max_bytes)
        # Phones append videos and previews after the end marker.
        yield stream.read(max_bytes).partition(_JPEG_END_OF_IMAGE)[0]
    elif magic.startswith(b'\x89PNG'):
        stream.seek(8)
        while len(header := stream.read(8)) == 8:
            length = int.from_bytes(header[:4], 'big')
            read_length = min(length, max_bytes) if header[4:] in _PNG_PIXEL_CHUNKS else 0
            yield _read_chunk(stream, length + 4, read_length)  # A 4-byte CRC follows the data.
    elif magic[8:] == b'WEBP':
        while len(header := stream.read(8)) == 8:
            length = int.from_bytes(header[4:], 'little')
            is_metadata = header[:4] in _WEBP_METADATA_CHUNKS
            yield _read_chunk(stream, length + length % 2, 0 if is_metadata else max_bytes)
    else:
        yield magic + stream.read(max_bytes)


def _read_chunk(stream: BinaryIO, length: int, max_bytes: int) -> bytes:
    """Advance `stream` by `length` bytes, and return the first `max_bytes` of them."""
    data = stream.read(min(length, max_bytes))
    stream.seek(length - len(data), os.SEEK_CUR)
    return data
