"""Match the lines of a predictions file to their records, and detect wrong box formats."""

import logging
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from irvg_mm.errors import InputError, InvertedBoxError
from irvg_mm.records.io import read_predictions, read_records
from irvg_mm.records.matching import HIT_IOU_THRESHOLD
from irvg_mm.records.metrics import (
    GroupKeys,
    Metrics,
    Pair,
    check_threshold,
    compute_metrics,
)
from irvg_mm.records.schema import Prediction, Record, is_plural
from irvg_mm.utils.boxes import Box, compute_box_iou
from irvg_mm.utils.text import quote_value

SkipCallback = Callable[[Record], None]

_XYWH = '[x, y, width, height]'
_NORMALIZED = 'coordinates normalized from 0 to 1'
_THOUSANDTHS = 'coordinates normalized from 0 to 1000'
_MAX_FORMAT_SAMPLES = 2000
_MIN_FORMAT_SAMPLES = 3
_LOW_HIT_RATE = 0.05
# Normalized coordinates may overshoot their range slightly.
_MAX_NORMALIZED, _MAX_THOUSANDTHS = 1.5, 1100


def score_files(
    records_path: str | Path,
    predictions_path: str | Path,
    on_several_targets: SkipCallback | None = None,
    *,
    by: GroupKeys | None = None,
    threshold: float | None = None,
) -> Metrics:
    """Return the metrics of a predictions file. No image is opened.

    Args:
        records_path: The labeled records.
        predictions_path: One prediction per record, in any order.
        on_several_targets: If given, plural records are passed to it and excluded from scoring.
        by: Record keys to break the metrics down by; see `compute_metrics`.
        threshold: If given, `present` is recomputed as `score >= threshold`.
    """
    pairs = stream_pairs(
        read_records(records_path), predictions_path, threshold, on_several_targets
    )
    return compute_metrics(pairs, by)


def read_pairs(
    records_path: str | Path,
    predictions_path: str | Path,
    *,
    threshold: float | None = None,
    on_several_targets: SkipCallback | None = None,
) -> list[Pair]:
    """Return (record, prediction) pairs in record order. The arguments are as in `score_files`."""
    records = read_records(records_path)
    return list(stream_pairs(records, predictions_path, threshold, on_several_targets))


def stream_pairs(
    records: Iterable[Record],
    predictions_path: str | Path,
    threshold: float | None = None,
    on_several_targets: SkipCallback | None = None,
) -> Iterator[Pair]:
    """Yield each of `records` with its prediction. The other arguments are as in `score_files`.

    Only out-of-order predictions are buffered. Missing or surplus predictions and a wrong box
    format raise InputError after the last pair.
    """
    if threshold is not None:
        check_threshold(threshold, 'the threshold')
    samples: list[_BoxSample] = []
    for record, prediction in _match_predictions(records, predictions_path, on_several_targets):
        if len(samples) < _MAX_FORMAT_SAMPLES and record.boxes and (box := prediction.candidate):
            samples.append(_BoxSample(box, record.boxes, record.width, record.height))
        yield record, prediction if threshold is None else prediction.with_threshold(threshold)
    if box_format := _detect_box_format(set(samples)):
        raise InputError(
            f'{predictions_path}: the boxes look like {box_format}; '
            'convert them to [x1, y1, x2, y2] in pixels'
        )
    hit_count = _count_hits(samples, HIT_IOU_THRESHOLD)
    if len(samples) >= _MIN_FORMAT_SAMPLES and hit_count <= _LOW_HIT_RATE * len(samples):
        logging.getLogger(__name__).warning(
            f'{predictions_path}: only {hit_count:,} of {len(samples):,} boxes hit; check that '
            f'they are [x1, y1, x2, y2] in pixels, and not {_XYWH}, [y1, x1, y2, x2] or '
            f'{_THOUSANDTHS}'
        )


class _PredictionReader:
    """Looks up predictions by image and text. Duplicates are returned in file order."""

    def __init__(self, path: str | Path) -> None:
        self._unread = self._read_file(path)
        self._buffer: dict[tuple[str, str], list[Prediction]] = {}

    def pop_match(self, record: Record) -> Prediction | None:
        key = _make_match_key(record) if self._buffer else None  # Not needed for a file in order
        if key and (buffered := self._buffer.get(key)):
            if len(buffered) == 1:
                del self._buffer[key]
            return buffered.pop(0)
        for prediction in self._unread:
            if prediction.text == record.text and prediction.image == record.image:
                return prediction
            key = key or _make_match_key(record)
            if (prediction_key := _make_match_key(prediction)) == key:
                return prediction
            self._buffer.setdefault(prediction_key, []).append(prediction)
        return None

    def read_remaining(self) -> list[Prediction]:
        remaining = chain(*self._buffer.values(), self._unread)
        return sorted(remaining, key=lambda prediction: prediction.line)

    @staticmethod
    def _read_file(path: str | Path) -> Iterator[Prediction]:
        try:
            yield from read_predictions(path)
        except InvertedBoxError as error:
            reason = f'{error.reason}; if the tool writes {_XYWH}, convert its boxes'
            raise InvertedBoxError(reason, location=error.location) from None


def _match_predictions(
    records: Iterable[Record], path: str | Path, on_plural: SkipCallback | None
) -> Iterator[Pair]:
    reader, pair_count = _PredictionReader(path), 0
    missing: list[Record] = []
    for record in records:
        if 'candidate' in record.extra and 'present' in record.extra:
            raise InputError(
                f'{record.location}: the entry is a prediction; pass the records file first'
            )
        prediction = reader.pop_match(record)
        if on_plural and is_plural(record):
            on_plural(record)
        elif prediction is None:
            missing.append(record)
        else:
            pair_count += 1
            yield record, prediction
    if not (pair_count or missing):
        raise InputError(f'{path}: there are no records to score it against')
    unmatched: dict[str, Sequence[Record | Prediction]]
    unmatched = {'missing': missing, 'surplus': reader.read_remaining()}
    summaries = [
        f'{len(items):,} {label}, first {items[0].location} '
        f'({quote_value(items[0].image)}, {quote_value(items[0].text)})'
        for label, items in unmatched.items()
        if items
    ]
    if summaries:
        raise InputError(f'{path}: each record needs one line: {"; ".join(summaries)}')


def _make_match_key(item: Record | Prediction) -> tuple[str, str]:
    """Normalize whitespace and Unicode composition, which other tools may change invisibly."""
    image, text = unicodedata.normalize('NFC', item.image), unicodedata.normalize('NFC', item.text)
    return ' '.join(image.split()), ' '.join(text.split())


class _BoxSample(NamedTuple):
    """A predicted box in an unknown format, with the ground-truth boxes and the image size."""

    box: Box
    targets: tuple[Box, ...]
    width: int | None
    height: int | None


_BoxDecoder = Callable[[_BoxSample, Box], Box]


def _detect_box_format(samples: set[_BoxSample]) -> str | None:
    """Return the format under which the boxes match their targets far better than as xyxy."""
    if not samples:
        return None
    coordinates = sorted(value for sample in samples for value in sample.box)
    percentile_99 = coordinates[len(coordinates) * 99 // 100]
    is_normalized = percentile_99 <= _MAX_NORMALIZED and any(value % 1 for value in coordinates)
    if is_normalized and max(max(sample.targets[0]) for sample in samples) > 2:
        return _NORMALIZED
    if _improves_hit_count(samples, _decode_xywh):
        return _XYWH
    if percentile_99 > _MAX_THOUSANDTHS:
        return None
    if all(sample.width and sample.height for sample in samples):
        return _THOUSANDTHS if _improves_hit_count(samples, _decode_thousandths) else None
    # A fitted scale matches by chance more often, so the criteria are stricter.
    is_scaled = _improves_hit_count(samples, _fit_scale, iou=0.8, min_fraction=0.3, min_count=5)
    return _THOUSANDTHS if is_scaled else None


def _improves_hit_count(
    samples: set[_BoxSample],
    decode: _BoxDecoder,
    iou: float = 0.7,
    min_fraction: float = 0.15,
    min_count: int | None = None,
) -> bool:
    """Return whether `decode` doubles the hits at `iou`, with a margin of the given minimums.

    Boxes that hit as often without `decode` are merely imprecise.
    """
    if _count_hits(samples, HIT_IOU_THRESHOLD, decode) <= _count_hits(samples, HIT_IOU_THRESHOLD):
        return False
    margin = _count_hits(samples, iou, decode) - 2 * _count_hits(samples, iou)
    min_count = min_count or min(len(samples), _MIN_FORMAT_SAMPLES)
    return margin >= max(min_count, min_fraction * len(samples))


def _count_hits(
    samples: Iterable[_BoxSample], iou: float, decode: _BoxDecoder = lambda sample, _: sample.box
) -> int:
    return sum(
        any(compute_box_iou(decode(sample, target), target) > iou for target in sample.targets)
        for sample in samples
    )


def _decode_xywh(sample: _BoxSample, _: Box) -> Box:
    x, y, width, height = sample.box
    return x, y, x + width, y + height


def _decode_thousandths(sample: _BoxSample, _: Box) -> Box:
    return _scale_box(sample.box, (sample.width or 0) / 1000, (sample.height or 0) / 1000)


def _fit_scale(sample: _BoxSample, target: Box) -> Box:
    """Scale the box so that (x2, y2) matches `target`, for when the image size is unknown.

    The scale must also explain the other two degrees of freedom, by at least halving the errors of
    the top-left corner and of the size. That is not so for a box that is shifted, or too short.
    """
    if min(sample.box) <= 0:  # A coordinate of 0 would match at any scale.
        return sample.box

    def compute_errors(box: Box) -> tuple[float, float]:
        dx1, dy1, dx2, dy2 = (a - b for a, b in zip(box, target, strict=True))
        return math.hypot(dx1, dy1), math.hypot(dx2 - dx1, dy2 - dy1)

    scaled = _scale_box(sample.box, target[2] / sample.box[2], target[3] / sample.box[3])
    errors = zip(compute_errors(scaled), compute_errors(sample.box), strict=True)
    return scaled if all(2 * after < before for after, before in errors) else sample.box


def _scale_box(box: Box, scale_x: float, scale_y: float) -> Box:
    return box[0] * scale_x, box[1] * scale_y, box[2] * scale_x, box[3] * scale_y
