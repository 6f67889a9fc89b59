"""Find resized and re-encoded copies of images.

A perceptual hash proposes pairs, and their thumbnails decide. The hash alone would merge distinct
images of a uniform domain, since it ignores color and small objects.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

from irvg_mm.errors import InputError
from irvg_mm.records.photos import decode_image

_DECODE_SIZE = 512
_DECODE_BATCH_SIZE = 64
_MAX_DECODE_THREADS = 8
_HASH_SIZE = 16  # The hash has 16 x 16 bits.
_MAX_HAMMING_DISTANCE = 64
_NEIGHBOR_COUNT = 4
_LUMA_SIZE, _CHROMA_SIZE = 32, 8
# The largest difference between the thumbnails of copies, as a fraction of their luma range.
_MAX_RELATIVE_DIFFERENCE = 0.08
_MIN_LUMA_RANGE = 16  # An image with less contrast is blank, and has nothing to be recognized by.
_NEUTRAL_CHROMA = 128  # The Cb and Cr of gray
_PAIRS_PER_CHUNK = 4096


class Fingerprint(NamedTuple):
    """An image's (width, height), its DCT hash as packed bits, and a flat uint8 YCbCr thumbnail."""

    size: tuple[int, int]
    perceptual_hash: bytes
    thumbnail: bytes


def compute_fingerprints(paths: Iterable[Path]) -> Iterator[Fingerprint | InputError]:
    """Yield the fingerprint of each image in `paths`, or the error that decoding it raised."""
    # Decoders release the GIL. Submitting in batches keeps Ctrl-C responsive.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODE_THREADS)) as pool:
        for batch in batched(paths, _DECODE_BATCH_SIZE):
            yield from pool.map(_compute_fingerprint, batch)


def find_near_duplicates(
    fingerprints: Sequence[Fingerprint | InputError],
) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices into `fingerprints` whose images are copies, in O(n log n) time."""
    valid = {i: item for i, item in enumerate(fingerprints) if isinstance(item, Fingerprint)}
    if len(valid) < 2:
        return
    indices = np.array(list(valid))
    hashes = _stack_bytes([item.perceptual_hash for item in valid.values()])
    thumbnails = _stack_bytes([item.thumbnail for item in valid.values()])
    luma_ranges = np.ptp(thumbnails[:, : _LUMA_SIZE**2], axis=1)
    is_grayscale = (thumbnails[:, _LUMA_SIZE**2 :] == _NEUTRAL_CHROMA).all(axis=1)
    rows = np.flatnonzero(luma_ranges >= _MIN_LUMA_RANGE)
    candidates = rows[_find_similar_hashes(hashes[rows])]
    for start in range(0, len(candidates), _PAIRS_PER_CHUNK):
        pairs = candidates[start : start + _PAIRS_PER_CHUNK]
        first, second = thumbnails[pairs.T]
        differences = np.maximum(first, second) - np.minimum(first, second)
        differences[is_grayscale[pairs].any(axis=1), _LUMA_SIZE**2 :] = 0  # Compare only the luma.
        tolerances = _MAX_RELATIVE_DIFFERENCE * luma_ranges[pairs].min(axis=1)
        is_copy = differences.max(axis=1) <= tolerances
        yield from map(tuple, indices[pairs[is_copy]].tolist())


def _compute_fingerprint(path: Path) -> Fingerprint | InputError:
    try:
        pixels, width, height = decode_image(path, _DECODE_SIZE)
    except InputError as error:
        return InputError(error.reason, location=error.location)  # Retains no traceback
    image = Image.frombytes('RGB', pixels.shape[1::-1], pixels.data, 'raw', 'BGR')
    image = image.resize((4 * _HASH_SIZE,) * 2, Image.Resampling.BILINEAR)
    bits = imagehash.phash(image, _HASH_SIZE).hash
    sizes = _LUMA_SIZE, _CHROMA_SIZE, _CHROMA_SIZE
    thumbnail = b''.join(
        channel.resize((size, size), Image.Resampling.BILINEAR).tobytes()
        for channel, size in zip(image.convert('YCbCr').split(), sizes, strict=True)
    )
    return Fingerprint((width, height), np.packbits(bits).tobytes(), thumbnail)


def _stack_bytes(rows: list[bytes]) -> np.ndarray:
    return np.frombuffer(b''.join(rows), np.uint8).reshape(len(rows), -1)


def _find_similar_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return (P, 2) pairs of rows of the (N, B) uint8 `hashes` with a small Hamming distance.

    This is Charikar's (2002) search: sort by each rotation of the hash, and compare only neighbors.
    Unlike hash buckets, it does not become quadratic when many images have the same hash.
    """
    row_count, byte_count = hashes.shape
    pair_codes = []
    for shift in range(byte_count):
        order = np.roll(hashes, -shift, axis=1).view(f'S{byte_count}').ravel().argsort(stable=True)
        words = hashes[order].view(np.uint64)
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            distances = np.bitwise_count(words[:-offset] ^ words[offset:]).sum(axis=1)
            positions = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
            low, high = np.sort([order[positions], order[positions + offset]], axis=0)
            pair_codes.append(low * row_count + high)
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), row_count), axis=1)
