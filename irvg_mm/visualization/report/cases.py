"""Serializes the selected cases and their thumbnails as the JSON that report.js renders."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from irvg_mm.errors import InputError
from irvg_mm.records import Prediction, Record, photo_path
from irvg_mm.records.metrics import get_group_value
from irvg_mm.records.photos import DecodedImage, decode_image
from irvg_mm.visualization.drawing import draw_overlays, encode_data_uri, encode_thumbnail
from irvg_mm.visualization.report.analysis import Run, compute_max_iou, iter_groups
from irvg_mm.visualization.text import TRUNCATION_NOTE, format_absence, truncate_text

ImageLoader = Callable[[Record], np.ndarray]
_JsonObject = dict[str, object]

_BUILTIN_KEYS = ('kind', 'targets', 'target_size', 'text_length', 'image')
_MAX_EXTRA_KEYS = 40
_MAX_BOXES = 100
_MAX_TEXT_LENGTH = 1000
_MAX_LISTED_IOUS = 5
_MAX_THUMBNAIL_SIZE = 800
_MAX_TOTAL_PIXELS = 100_000_000  # Of all thumbnails, if they were square.
_MAX_HEATMAP_SIZE = 256
_SCORE_DECIMALS = range(2, 7)
_SEVERITY_DECIMALS = 6


class AttributeFormatter:
    """Formats the value of a record key for display. Reports are shared, so no path is absolute.

    An absolute image path is shown relative to its base directory (`image_root`, or else that of
    the records file). If it is outside, the common directory of such images is removed instead.
    """

    def __init__(self, records: Sequence[Record], image_root: str | Path | None) -> None:
        self._relative_paths: dict[str, str] = {}
        external_images = []
        for source, image in {(record.source, record.image) for record in records}:
            if not (path := Path(image)).is_absolute():
                continue
            base_directory = Path(image_root or Path(source).parent).resolve()
            if path.is_relative_to(base_directory):
                self._relative_paths[image] = path.relative_to(base_directory).as_posix()
            else:
                external_images.append(image)
        if external_images:
            common_directory = os.path.commonpath([Path(image).parent for image in external_images])
            for image in external_images:
                self._relative_paths[image] = Path(image).relative_to(common_directory).as_posix()

    def __call__(self, value: str) -> str:
        """Return `value` truncated, and made relative if it is an absolute image path."""
        return truncate_text(self._relative_paths.get(value, value))


def serialize_cases(
    runs: Sequence[Run], indices: Sequence[int], by: Sequence[str], format_value: AttributeFormatter
) -> dict[int, _JsonObject]:
    """Return the case of each record in `indices`. Its filter attributes include the keys `by`."""
    records = {index: runs[0].pairs[index][0] for index in indices}
    key_counts = Counter(key for record in records.values() for key in record.extra)
    keys = dict.fromkeys([*by, *_BUILTIN_KEYS, *dict(key_counts.most_common(_MAX_EXTRA_KEYS))])
    return {
        index: {
            'text': truncate_text(record.text, _MAX_TEXT_LENGTH),
            'gt_boxes': (record.boxes or ())[:_MAX_BOXES],
            'attributes': [
                (truncate_text(key), format_value(get_group_value(record, key))) for key in keys
            ],
            'groups': {
                name: round(severity, _SEVERITY_DECIMALS)
                for name, severity, _ in iter_groups(runs, index)
            },
            'predictions': [_serialize_prediction(run, index) for run in runs],
        }
        for index, record in records.items()
    }


def attach_images(
    cases: dict[int, _JsonObject],
    records: Sequence[Record],
    image_root: str | Path | None,
    load_image: ImageLoader | None,
    heatmaps: Sequence[np.ndarray | None],
) -> list[_JsonObject]:
    """Return one thumbnail per distinct image, and add `image_index` and `heatmap` to `cases`.

    An unreadable image gets an `error` instead of a thumbnail. `write_report` documents the rest.
    """
    indices_by_image = defaultdict(list)
    for index in cases:
        indices_by_image[records[index].source, records[index].image].append(index)
    max_size = min(_MAX_THUMBNAIL_SIZE, math.isqrt(_MAX_TOTAL_PIXELS // len(indices_by_image)))
    thumbnails: list[_JsonObject] = []
    for image_index, indices in enumerate(indices_by_image.values()):
        for index in indices:
            cases[index]['image_index'] = image_index
        try:
            if load_image:
                image = DecodedImage.from_array(load_image(records[indices[0]]))
            else:
                image = _read_image(photo_path(records[indices[0]], image_root), max_size)
        except InputError as error:
            thumbnails.append({'error': truncate_text(str(error))})
            continue
        size = image.width, image.height
        thumbnails.append({'src': encode_thumbnail(image.pixels, max_size), 'size': size})
        for index in indices if heatmaps else ():
            if (heatmap := heatmaps[index]) is not None:
                long_side = min(_MAX_HEATMAP_SIZE, max(size))
                overlay = draw_overlays(image.pixels, long_side=long_side, heatmap=heatmap)
                uri = encode_data_uri(overlay, quality=70)
                cases[index]['heatmap'] = {'src': uri, 'peak': f'{heatmap.max():.2f}'}
    return thumbnails


def _read_image(path: Path, max_size: int) -> DecodedImage:
    """Decode an image. Error messages omit the local `path`, because reports are shared."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a very long name)
        raise InputError('The image was not found; set the base directory with --image-root.')
    try:
        return decode_image(path, max_size)
    except InputError as error:
        raise InputError(f'Unreadable image: {error.reason}.') from None


def _serialize_prediction(run: Run, index: int) -> _JsonObject:
    record, prediction = run.pairs[index]
    outcome, severity = run.diagnoses[index]
    is_rejected = record.boxes and not prediction.present and prediction.candidate is not None
    sentences = _describe_presence(prediction, run.threshold), _describe_ious(record, prediction)
    return {
        'outcome': outcome.label,
        'is_error': outcome.is_error,
        'severity': round(severity, _SEVERITY_DECIMALS),
        'boxes': prediction.boxes[:_MAX_BOXES],
        'rejected_boxes': [prediction.candidate] if is_rejected else [],
        'description': ' '.join(filter(None, sentences)),
    }


def _describe_presence(prediction: Prediction, threshold: float | None) -> str:
    text = 'Present' if prediction.present else 'Not present'
    if prediction.unmatched:
        text = 'N' + truncate_text(format_absence(prediction.unmatched))[1:]
    if (score := prediction.score) is not None and threshold is not None:
        # Use enough decimals to distinguish the score from the threshold.
        decimals = next(
            (count for count in _SCORE_DECIMALS if round(score, count) != round(threshold, count)),
            _SCORE_DECIMALS.start,
        )
        relation = 'is below' if score < threshold else 'reaches'
        text += (
            f'. Its score {score:.{decimals}f} {relation} the threshold {threshold:.{decimals}f}'
        )
    elif score is not None:
        text += f', with a score of {score:.2f}'
    return f'{text} ({TRUNCATION_NOTE}).' if prediction.extra.get('truncated') else f'{text}.'


def _describe_ious(record: Record, prediction: Prediction) -> str:
    targets, boxes = record.boxes, prediction.boxes
    if not targets or prediction.candidate is None:
        return ''
    if not boxes:
        return f'Its candidate has IoU {compute_max_iou(prediction.candidate, targets):.2f}.'
    ious = ', '.join(f'{compute_max_iou(box, targets):.2f}' for box in boxes[:_MAX_LISTED_IOUS])
    ious += ' and more' if len(boxes) > _MAX_LISTED_IOUS else ''
    if len(boxes) == len(targets) == 1:
        return f'IoU {ious}.'
    return f'Boxes: {len(boxes)}, targets: {len(targets)}; IoU {ious}.'
