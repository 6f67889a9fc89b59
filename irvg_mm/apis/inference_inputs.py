"""Validates the inferencer's options, and groups its images and texts into per-image requests."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import batched, count, islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from irvg_mm.errors import InputError
from irvg_mm.records import Record, photo_path
from irvg_mm.records.metrics import check_threshold
from irvg_mm.records.photos import DecodedImage, decode_image, list_images
from irvg_mm.utils.text import is_blank
from irvg_mm.utils.video_io import is_video_path

ImageSource = str | Path | bytes | np.ndarray | Image.Image
TextsArgument = str | Sequence[str | Sequence[str]]

_CHUNK_SIZE = 4096  # records that a stream groups by image at a time, which bounds its memory
_SOURCE_ID_LENGTH = 12  # hexadecimal digits
_NO_WINDOW_MESSAGE = 'no window is opened; use out_dir=, return_vis=True or `irvg app`'
_NO_ENTITIES_MESSAGE = 'each entry of texts= is one complete expression'
# Keywords of MMDetection's DetInferencer: the default, which is accepted, and the error message.
_UNSUPPORTED_KEYWORDS = {
    'scope': ('mmdet', "all components are registered in MMDetection's scope"),
    'palette': ('none', 'there are no classes to color'),
    'show': (False, _NO_WINDOW_MESSAGE),
    'wait_time': (0, _NO_WINDOW_MESSAGE),
    'stuff_texts': (None, 'the model predicts boxes, not segmentation masks'),
    'custom_entities': (False, _NO_ENTITIES_MESSAGE),
    'tokens_positive': (None, _NO_ENTITIES_MESSAGE),
}


@dataclass(frozen=True)
class InferenceOptions:
    """The options of one inference call. Construction validates them, without needing a model.

    Attributes:
        batch_size: The number of images per forward pass.
        threshold: The presence threshold, or None for the one stored in the model.
        top_k: The maximum number of `alternatives` per prediction line.
        output_directory: The directory to save visualizations in.
        overwrite: Whether a visualization may replace a file that irvg_mm did not write.
        heatmaps: Whether visualizations include the model's heatmaps.
        draw_prediction: Whether visualizations include the prediction.
        max_visualization_size: The maximum length of a visualized image's longer side, in pixels.
        return_visualizations: Whether to set `InferenceResult.visualization`.
        return_data_samples: Whether to set `InferenceResult.data_sample`.
        cache_texts: Whether to cache the text tower's outputs for the duration of the call.
    """

    batch_size: int = 1
    threshold: float | None = None
    top_k: int | None = None
    output_directory: str | Path | None = None
    _: KW_ONLY
    overwrite: bool = False
    heatmaps: bool = False
    draw_prediction: bool = True
    max_visualization_size: int | None = None
    return_visualizations: bool = False
    return_data_samples: bool = False
    cache_texts: bool = False

    def __post_init__(self) -> None:
        _check_positive_integer('batch_size', self.batch_size)
        if self.top_k is not None:
            _check_positive_integer('top_k', self.top_k)
        if self.threshold is not None:
            check_threshold(self.threshold, 'the threshold')
        if self.heatmaps and not self.needs_visualization:
            raise InputError('heatmaps=True requires out_dir= or return_vis=')
        check_path_type('out_dir', self.output_directory)
        if self.output_directory and Path(self.output_directory).is_file():
            raise InputError(
                f'{self.output_directory}: the output path is a file; expected a directory'
            )

    @property
    def needs_visualization(self) -> bool:
        """Whether visualizations are saved or returned."""
        return bool(self.output_directory) or self.return_visualizations


class ImageRequest(NamedTuple):
    """One image and all expressions to ground in it.

    Attributes:
        source: The image, which is not decoded until `load_image` is called.
        records: One record per expression.
        indices: The position of each record in the output, counted from 0 across all requests.
        is_rgb: Whether an array `source` is RGB rather than BGR.
    """

    source: ImageSource
    records: list[Record]
    indices: list[int]
    is_rgb: bool = False

    @property
    def path(self) -> Path | None:
        """The image's file, if `source` is a path or a PIL image opened from one."""
        name = getattr(self.source, 'filename', self.source)
        return Path(name) if isinstance(name, str | Path) and name else None

    def compute_source_ids(self) -> dict[int, str]:
        """Return, by output index, a digest of the record's text and the image's path or data."""
        digest = hashlib.sha256()
        if self.path:
            digest.update(os.fsencode(self.path.absolute()))
        elif isinstance(self.source, bytes):
            digest.update(self.source)
        elif isinstance(self.source, np.ndarray | Image.Image):
            digest.update(self.source.tobytes())
        source_ids = {}
        for index, record in zip(self.indices, self.records, strict=True):
            pair_digest = hashlib.sha256(digest.digest() + ascii(record.text).encode())
            source_ids[index] = pair_digest.hexdigest()[:_SOURCE_ID_LENGTH]
        return source_ids

    def load_image(self, decode_size: int | None = None) -> DecodedImage:
        """Decode `source` to BGR. A JPEG may be downscaled to a longer side >= `decode_size`."""
        source, name = self.source, self.records[0].image
        if is_video_path(source):
            raise InputError(
                f'{name}: the input is a video; pass it alone to irvg predict, or to stream_clip()'
            )
        if isinstance(source, str | Path | bytes | Image.Image):
            return decode_image(source, decode_size, None if self.path else name)
        if not isinstance(source, np.ndarray):
            raise InputError(
                f'{name}: an image must be a path, encoded bytes, a PIL image or a NumPy array, '
                f'got {type(source).__name__}'
            )
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise InputError(
                f'{name}: an array must have shape (height, width, 3) and dtype uint8, '
                f'got {source.shape} {source.dtype}'
            )
        bgr_pixels = np.ascontiguousarray(source[..., ::-1]) if self.is_rgb else source
        return DecodedImage.from_array(bgr_pixels)


class PairedInputs(NamedTuple):
    """The result of `pair_inputs`.

    Attributes:
        requests: One request per image, created lazily.
        image_count: The number of requests.
        line_count: The number of (image, text) pairs.
        single_text: The text, if all pairs have the same one.
        warnings: A description of the skipped entries of each input directory.
    """

    requests: Iterator[ImageRequest]
    image_count: int
    line_count: int
    single_text: str | None
    warnings: list[str]


def pair_inputs(inputs: ImageSource | Iterable[ImageSource], texts: TextsArgument) -> PairedInputs:
    """Pair `inputs` with `texts`, as described in `GroundingInferencer.__call__`."""
    # File objects, arrays and tensors are iterable, but each represents a single image.
    if _is_collection(inputs) and not (hasattr(inputs, 'read') or hasattr(inputs, '__dlpack__')):
        items = _to_list(inputs)
        text_entries = _to_list(texts) if _is_collection(texts) else [texts] * len(items)
    else:
        items, text_entries = [inputs], [texts]
    if len(text_entries) != len(items):
        raise InputError(
            f'got {len(items)} images and {len(text_entries)} entries in texts; expected one '
            'text for all images, or one entry (a text or a list of texts) per image'
        )
    pairs: list[tuple[ImageSource, list[str]]] = []
    warnings = []
    for item, text_entry in zip(map(_normalize_source, items), text_entries, strict=True):
        expressions = parse_texts(text_entry, _get_image_name(item, len(pairs)))
        sources: Sequence[ImageSource] = [item]
        if isinstance(item, str | Path) and os.path.isdir(item):  # noqa: PTH112 (it never raises)
            sources, warning = list_images(Path(item))
            warnings += [warning] if warning else []
        pairs += [(source, expressions) for source in sources]
    if warnings and not pairs:
        raise InputError(warnings[0])
    unique_texts = {text for _, expressions in pairs for text in expressions}
    single_text = unique_texts.pop() if len(unique_texts) == 1 else None
    line_count = sum(len(expressions) for _, expressions in pairs)
    return PairedInputs(_iter_requests(pairs), len(pairs), line_count, single_text, warnings)


def parse_texts(texts: object, image_name: str) -> list[str]:
    """Return `texts`, a string or a collection of strings, as a list of non-blank strings."""
    items = _to_list(texts)
    if not items or not all(isinstance(text, str) and not is_blank(text) for text in items):
        raise InputError(f'{image_name}: an expression is empty or not a string')
    return [str(text) for text in items]


def parse_records(items: Iterable[Record | Mapping[str, Any]]) -> Iterator[Record]:
    """Lazily convert `items` to records, validating each dict like a line of a records file."""
    if not _is_collection(items):
        raise InputError(
            f'records must be a list or an iterator, got {type(items).__name__}; to read a file, '
            'use irvg_mm.records.read_records(path, require_boxes=False)'
        )
    return (_parse_record(item, line_number) for line_number, item in enumerate(items, 1))


def iter_request_chunks(
    records: Iterable[Record], image_root: str | Path | None
) -> Iterator[list[ImageRequest]]:
    """Read `records` in chunks, and yield each chunk's requests in order of first occurrence."""
    for chunk in batched(enumerate(records), _CHUNK_SIZE):
        requests: dict[Path, ImageRequest] = {}
        for index, record in chunk:
            path = photo_path(record, image_root)
            request = requests.setdefault(path, ImageRequest(path, [], []))
            request.records.append(record)
            request.indices.append(index)
        yield list(requests.values())


def check_path_type(name: str, value: object) -> None:
    """Raise `InputError` unless `value`, the argument called `name`, is a path or None."""
    if not isinstance(value, str | os.PathLike | None):
        raise InputError(f'{name} must be a string or a Path, got {type(value).__name__}')


def check_unsupported_keywords(keywords: Mapping[str, object]) -> None:
    """Raise unless each of `keywords` is a keyword of `DetInferencer` with its default value."""
    for name, value in keywords.items():
        if name not in _UNSUPPORTED_KEYWORDS:
            raise TypeError(f'GroundingInferencer got an unexpected keyword argument {name!r}')
        default, reason = _UNSUPPORTED_KEYWORDS[name]
        if value != default:
            raise InputError(f"DetInferencer's {name}= is not supported: {reason}")


def _check_positive_integer(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f'{name} must be an integer of at least 1, got {value!r}')


def _parse_record(item: object, line_number: int) -> Record:
    if isinstance(item, Record) and isinstance(item.image, str | Path):
        return item
    fields = item.to_json() if isinstance(item, Record) else item
    if not isinstance(fields, Mapping):
        raise InputError(
            f'record {line_number}: expected a Record, or a dict with "image" and "text", '
            f'got {type(item).__name__}'
        )
    fields = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in fields.items()
    }
    return Record.from_json(fields, line=line_number, require_boxes=False)


def _is_collection(value: object) -> bool:
    is_single_value = isinstance(value, str | bytes | bytearray | memoryview | Mapping)
    return isinstance(value, Iterable) and not is_single_value and getattr(value, 'ndim', 1) > 0


def _to_list(value: Any) -> list[Any]:
    return list(value) if _is_collection(value) else [value]


def _normalize_source(item: ImageSource | bytearray | memoryview) -> ImageSource:
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    return os.fsdecode(item) if isinstance(item, os.PathLike) else item


def _iter_requests(pairs: list[tuple[ImageSource, list[str]]]) -> Iterator[ImageRequest]:
    line_indices = count()
    for image_index, (source, texts) in enumerate(pairs):
        records = [Record(_get_image_name(source, image_index), text, None) for text in texts]
        yield ImageRequest(source, records, list(islice(line_indices, len(records))))


def _get_image_name(source: ImageSource, index: int) -> str:
    return str(source) if isinstance(source, str | Path) else f'<input {index}>'
