"""Error analysis: classifies each prediction, and selects the cases that a report shows."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from irvg_mm.records import Prediction, Record
from irvg_mm.records.matching import HIT_IOU_THRESHOLD, has_perfect_matching
from irvg_mm.utils.boxes import Box, compute_box_iou

Pairs = Sequence[tuple[Record, Prediction]]

# How a record's correctness in a run differs from that in the first run.
CHANGES = ('fixed', 'broken')

_MIN_LOOSE_IOU = 0.1
_MAX_CASES = 2000
_MAX_IMAGES = 500
_MAX_BREAKDOWN_ROWS = 50
_MAX_KINDS = 12
_CASES_PER_BREAKDOWN_ROW = 10
# The number of cases selected from a group, for each one from a group of correct predictions.
_ERROR_WEIGHT = 4
_CHANGE_WEIGHT = 8
_CURVE_QUANTILES = 200
_MAX_DECIMALS = 17


class Outcome(Enum):
    """A type of correct or incorrect prediction, with the label and description to display."""

    FALSE_ALARM_ACCEPTED = 'False alarm accepted', 'There is no target, but a box is predicted.'
    TARGET_REJECTED = 'Target rejected', 'There is a target, but the prediction is "not present".'
    WRONG_OBJECT = 'Wrong object', f'A box has an IoU below {_MIN_LOOSE_IOU}, or is a duplicate.'
    LOOSE_BOX = 'Loose box', f'A box has an IoU of only {_MIN_LOOSE_IOU} to {HIT_IOU_THRESHOLD}.'
    TOO_MANY_BOXES = 'Too many boxes', 'A target is hit, but there are more boxes than targets.'
    TOO_FEW_BOXES = 'Too few boxes', 'A target is hit, but there are fewer boxes than targets.'
    TARGET_FOUND = (
        'Target found',
        f'Each target has one box, with an IoU above {HIT_IOU_THRESHOLD}.',
    )
    FALSE_ALARM_REJECTED = 'False alarm rejected', 'There is no target, and none is predicted.'

    def __init__(self, label: str, description: str) -> None:
        self.label, self.description = label, description
        self.is_error = self.name not in ('TARGET_FOUND', 'FALSE_ALARM_REJECTED')
        self.has_target = not self.name.startswith('FALSE_ALARM')


class Diagnosis(NamedTuple):
    """An outcome and its `severity` from 0 to 1: high for a confident error or a marginal hit."""

    outcome: Outcome
    severity: float


class Run(NamedTuple):
    """One model's predictions, their `threshold` if it is known, and a diagnosis per record."""

    name: str
    pairs: Pairs
    threshold: float | None
    diagnoses: list[Diagnosis]


class OperatingPoint(NamedTuple):
    """The metrics, as percentages, that `irvg score --threshold` reports for `threshold`."""

    threshold: float
    t_acc: float
    r_fad: float
    r_mix: float


def classify_prediction(record: Record, prediction: Prediction) -> Diagnosis:
    """Diagnose `prediction` against the ground truth of `record`."""
    targets, boxes = record.boxes or (), prediction.boxes
    score = float(prediction.present) if prediction.score is None else prediction.score
    if not targets and prediction.present:
        return Diagnosis(Outcome.FALSE_ALARM_ACCEPTED, score)
    if not targets:
        return Diagnosis(Outcome.FALSE_ALARM_REJECTED, score)
    if not prediction.present:
        return Diagnosis(Outcome.TARGET_REJECTED, 1 - score)
    ious = [compute_max_iou(box, targets) for box in boxes]
    min_iou = min(ious, default=0)  # A low threshold can accept a prediction without a box.
    if has_perfect_matching(boxes, targets):
        return Diagnosis(Outcome.TARGET_FOUND, 1 - min_iou)
    if (excess_count := len(boxes) - len(targets)) and max(ious, default=0) > HIT_IOU_THRESHOLD:
        outcome = Outcome.TOO_MANY_BOXES if excess_count > 0 else Outcome.TOO_FEW_BOXES
        return Diagnosis(outcome, abs(excess_count) / max(len(boxes), len(targets)))
    if _MIN_LOOSE_IOU <= min_iou <= HIT_IOU_THRESHOLD:
        return Diagnosis(Outcome.LOOSE_BOX, 1 - min_iou)
    return Diagnosis(Outcome.WRONG_OBJECT, score)


def compute_max_iou(box: Box, targets: Sequence[Box]) -> float:
    """Return the highest IoU of the xyxy `box` with any of the `targets`."""
    return max(compute_box_iou(box, target) for target in targets)


def compute_threshold_curve(pairs: Pairs, threshold: float | None = None) -> list[OperatingPoint]:
    """Return the operating points at quantiles of the scores, by increasing threshold.

    They include the point with the highest `r_mix`, and that of `threshold`. The list is empty
    unless all `pairs` have scores, and there are targets and false alarms.
    """
    if any(prediction.score is None for _, prediction in pairs):
        return []
    scores = np.array([prediction.score for _, prediction in pairs], float)
    has_target = np.array([bool(record.boxes) for record, _ in pairs], bool)
    if has_target.all() or not has_target.any():
        return []
    is_correct_if_present = [
        has_perfect_matching(prediction.with_threshold(0).boxes, record.boxes)
        for record, prediction in pairs
        if record.boxes
    ]
    positives, negatives = np.sort(scores[has_target]), np.sort(scores[~has_target])
    hits = np.sort(scores[has_target][is_correct_if_present])

    # All thresholds in (bounds[i - 1], bounds[i]] give the same predictions.
    bounds = np.unique([*scores, 1])
    true_positive_counts = positives.size - np.searchsorted(positives, bounds)
    true_negative_counts = np.searchsorted(negatives, bounds)
    correct_counts = true_negative_counts + hits.size - np.searchsorted(hits, bounds)
    selected_scores = [1, bounds[correct_counts.argmax()]]
    for values in positives, negatives:
        selected_scores.extend(values[np.linspace(0, values.size - 1, _CURVE_QUANTILES, dtype=int)])
    thresholds = {
        index: _find_shortest_decimal(bounds[index - 1], bounds[index]) if index else 0
        for index in np.searchsorted(bounds, selected_scores).tolist()
    }
    if threshold is not None:
        thresholds[int(np.searchsorted(bounds, threshold))] = threshold
    return [
        OperatingPoint(
            thresholds[index],
            float(100 * true_positive_counts[index] / positives.size),
            float(100 * true_negative_counts[index] / negatives.size),
            float(100 * correct_counts[index] / scores.size),
        )
        for index in sorted(thresholds)
    ]


def estimate_threshold(pairs: Pairs) -> float | None:
    """Return the shortest decimal that separates the present from the absent predictions.

    Return None if a score is missing, if only one class is predicted, or if the scores overlap.
    """
    scores: dict[bool, list[float]] = {False: [], True: []}
    for _, prediction in pairs:
        if prediction.score is None:
            return None
        scores[bool(prediction.present)].append(prediction.score)
    if not all(scores.values()):
        return None
    low, high = max(scores[False]), min(scores[True])
    return _find_shortest_decimal(low, high) if low < high else None


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return the number in (`low`, `high`] with the fewest decimals, nearest to the midpoint."""
    low, high = float(low), float(high)
    for decimals in range(1, _MAX_DECIMALS):
        for candidate in round((low + high) / 2, decimals), round(high, decimals):
            if low < candidate <= high:
                return candidate
    return high


def count_false_alarm_kinds(records: Sequence[Record]) -> dict[str, int]:
    """Count the false alarms among `records`, for the most frequent values of `kind`."""
    counts = Counter(record.kind for record in records if record.kind and not record.boxes)
    return dict(counts.most_common(_MAX_KINDS))


def select_breakdown_rows(
    indices_by_value: Mapping[str, Sequence[int]],
) -> dict[str, Sequence[int]]:
    """Keep the values of a `by` key that have the most records, in their original order."""
    counts = Counter({value: len(indices) for value, indices in indices_by_value.items()})
    largest = dict(counts.most_common(_MAX_BREAKDOWN_ROWS))
    return {value: indices for value, indices in indices_by_value.items() if value in largest}


def iter_groups(runs: Sequence[Run], record_index: int) -> Iterator[tuple[str, float, int]]:
    """Yield (group ID, severity, selection weight) for each group that a record belongs to.

    A group ID is a run's index and an outcome or a change, such as '0:LOOSE_BOX' or '1:fixed'.
    """
    baseline = runs[0].diagnoses[record_index]
    for run_index, run in enumerate(runs):
        outcome, severity = run.diagnoses[record_index]
        yield f'{run_index}:{outcome.name}', severity, _ERROR_WEIGHT if outcome.is_error else 1
        if baseline.outcome.is_error and not outcome.is_error:
            yield f'{run_index}:fixed', baseline.severity, _CHANGE_WEIGHT
        elif outcome.is_error and not baseline.outcome.is_error:
            yield f'{run_index}:broken', severity, _CHANGE_WEIGHT


def select_cases(
    records: Sequence[Record], runs: Sequence[Run], breakdown_rows: Iterable[Sequence[int]]
) -> tuple[list[int], Counter[str]]:
    """Select a bounded, stratified sample of the most severe cases.

    The strata are each kind of false alarm within each group, and each of the `breakdown_rows`
    (lists of record indices).

    Returns:
        The selected record indices in ascending order, and the size of each group.
    """
    kinds = count_false_alarm_kinds(records)
    group_sizes = Counter[str]()
    strata: dict[str, dict[str | None, list[tuple[float, int, int]]]]
    strata = defaultdict(lambda: defaultdict(list))
    for index, record in enumerate(records):
        kind = record.kind if record.kind in kinds else None
        for group, severity, weight in iter_groups(runs, index):
            strata[group][kind].append((-severity, index, weight))
            group_sizes[group] += 1

    # Pairs of (priority, record index). Lower priorities are selected first.
    queue: list[tuple[float, int]] = []
    for cases_by_kind in strata.values():
        ranked = (heapq.nsmallest(_MAX_CASES, cases) for cases in cases_by_kind.values())
        interleaved = filter(None, chain.from_iterable(zip_longest(*ranked)))
        queue += [(rank / weight, index) for rank, (_, index, weight) in enumerate(interleaved)]

    def get_sort_key(index: int) -> tuple[bool, float]:
        diagnoses = (run.diagnoses[index] for run in runs)
        return max((outcome.is_error, severity) for outcome, severity in diagnoses)

    for indices in breakdown_rows:
        queue += enumerate(heapq.nlargest(_CASES_PER_BREAKDOWN_ROW, indices, key=get_sort_key))

    # An image takes far more bytes than a case, so each has its own limit.
    images: set[tuple[str, str]] = set()
    selected = []
    for index in dict.fromkeys(index for _, index in sorted(queue)):
        image = records[index].source, records[index].image
        if image in images or len(images) < _MAX_IMAGES:
            images.add(image)
            selected.append(index)
    return sorted(selected[:_MAX_CASES]), group_sizes
