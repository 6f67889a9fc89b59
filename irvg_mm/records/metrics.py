"""Grounding metrics, their breakdown by record keys, and threshold calibration."""

import json
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, cast

from irvg_mm.errors import InputError
from irvg_mm.records.matching import (
    GREC_GIOU_THRESHOLD,
    HIT_IOU_THRESHOLD,
    MAX_TARGETS,
    has_grec_matching,
    has_perfect_matching,
)
from irvg_mm.records.schema import RECORD_KEYS, Prediction, Record
from irvg_mm.utils.boxes import compute_box_iou
from irvg_mm.utils.text import quote_value

Pair = tuple[Record, Prediction]
GroupKeys = str | Sequence[str]
Metrics = dict[str, Any]
"""Percentages by metric name, None where undefined. Only `by` and `intervals` are nested."""

METRICS = {
    'acc': 'targets whose best box has IoU > 0.5',
    'r_fad': 'absent targets predicted absent (N-acc)',
    'r_mix': 'all records predicted correctly',
    't_acc': 'targets predicted present (T-acc)',
    'auroc': 'of the score, present vs. absent targets',
    'grec_precision': 'all records predicted correctly by GIoU: Pr@(F1=1)',
    'acc@0.75': 'targets whose best box has IoU > 0.75',
    'acc@0.9': 'targets whose best box has IoU > 0.9',
    'miou': "mean IoU of a target's best box",
}
# Every metric except `auroc` is a ratio of two sums over fields of `Outcome`.
RATIO_METRICS = {
    'acc': ('is_hit', 'is_positive'),
    'r_fad': ('is_true_negative', 'is_negative'),
    'r_mix': ('is_correct', 'weight'),
    't_acc': ('is_true_positive', 'is_positive'),
    'grec_precision': ('is_grec_correct', 'weight'),
    'acc@0.75': ('is_hit_75', 'is_positive'),
    'acc@0.9': ('is_hit_90', 'is_positive'),
    'miou': ('iou', 'is_positive'),
}

_MISSING_GROUP = '(missing)'
_SIZE_GROUPS = ('small', 'medium', 'large')
_SIZE_BOUNDARIES = (32**2, 96**2)  # COCO's area ranges
_LENGTH_GROUPS = ('1-2 words', '3-5 words', '6-10 words', '11+ words')
_LENGTH_BOUNDARIES = (3, 6, 11)
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class Outcome(NamedTuple):
    """The terms that one prediction contributes to `RATIO_METRICS`.

    A record is positive if it has a target. True positives and negatives depend only on `present`,
    and hits only on the candidate box. A correct prediction has exactly the ground-truth boxes.
    """

    is_positive: bool = False
    is_negative: bool = False
    is_true_positive: bool = False
    is_true_negative: bool = False
    is_correct: bool = False
    is_grec_correct: bool = False
    is_hit: bool = False
    is_hit_75: bool = False
    is_hit_90: bool = False
    iou: float = 0.0
    weight: int = 1


_FALSE_POSITIVE = Outcome(is_negative=True)
_TRUE_NEGATIVE = Outcome(
    is_negative=True, is_true_negative=True, is_correct=True, is_grec_correct=True
)


class EvaluationResults:
    """Per-record results, from which the metrics of any subset of rows can be computed.

    Args:
        pairs: Each labeled record with its prediction. They are consumed once, and not retained.
        by: The record keys to group the rows by.

    Attributes:
        rows: The indices of all rows.
        outcomes: The `Outcome` of each row.
        scores: The predicted score of each row.
        images: The image path of each row.
        groups: The row indices by key and value, for each key in `by`.
    """

    def __init__(self, pairs: Iterable[Pair], by: GroupKeys | None = None) -> None:
        self.outcomes: list[Outcome] = []
        self.scores: list[float | None] = []
        self.images: list[str] = []
        self._false_alarm_kinds: dict[int, str] = {}
        groups = {key: defaultdict[str, list[int]](list) for key in parse_group_keys(by)}
        for row, (record, prediction) in enumerate(pairs):
            # NaN has no sort order, and would silently give a wrong AUROC.
            if (score := prediction.score) is not None and not 0 <= score <= 1:
                raise InputError(f'the score is {score}, not from 0 to 1', location=record.location)
            self.outcomes.append(_evaluate_prediction(record, prediction))
            self.scores.append(score)
            self.images.append(sys.intern(record.image))
            if record.kind and not record.boxes:
                self._false_alarm_kinds[row] = record.kind
            for key, rows_by_value in groups.items():
                rows_by_value[get_group_value(record, key)].append(row)
        if not self.outcomes:
            raise InputError('there are no records to score')
        self.rows = range(len(self.outcomes))
        self.groups: dict[str, dict[str, list[int]]] = {}
        for key, rows_by_value in groups.items():
            check_group_key(key, rows_by_value)
            self.groups[key] = {v: rows_by_value[v] for v in _sort_group_values(rows_by_value)}

    def compute_metrics(self) -> Metrics:
        """Return the metrics of all rows, and those of each group under `by`."""
        by = {
            key: {
                value: {'records': len(rows), **self.compute_subset_metrics(rows)}
                for value, rows in rows_by_value.items()
            }
            for key, rows_by_value in self.groups.items()
        }
        return self.compute_subset_metrics(self.rows) | ({'by': by} if by else {})

    def compute_subset_metrics(self, rows: Sequence[int]) -> Metrics:
        """Return `METRICS`, and `r_fad/<kind>` for each kind of false alarm, over `rows`."""
        outcomes = [self.outcomes[row] for row in rows]
        sums = dict(zip(Outcome._fields, map(sum, zip(*outcomes, strict=True)), strict=True))
        metrics: Metrics = dict.fromkeys(METRICS)
        for name, (numerator, denominator) in RATIO_METRICS.items():
            if sums[denominator]:
                metrics[name] = 100 * sums[numerator] / sums[denominator]
        metrics['auroc'] = _compute_auroc(outcomes, [self.scores[row] for row in rows])
        for kind, kind_rows in self.group_false_alarms(rows).items():
            rejected_count = sum(self.outcomes[row].is_true_negative for row in kind_rows)
            metrics[f'r_fad/{kind}'] = 100 * rejected_count / len(kind_rows)
        return metrics

    def group_false_alarms(self, rows: Iterable[int]) -> dict[str, list[int]]:
        """Return the false alarms among `rows`, grouped by kind."""
        rows_by_kind = defaultdict(list)
        for row in rows:
            if row in self._false_alarm_kinds:
                rows_by_kind[self._false_alarm_kinds[row]].append(row)
        return dict(sorted(rows_by_kind.items()))


def compute_metrics(pairs: Iterable[Pair], by: GroupKeys | None = None) -> Metrics:
    """Score (record, prediction) `pairs`.

    Returns:
        `METRICS` as percentages, None where undefined, and `r_fad/<kind>` for each kind of false
        alarm. Record keys in `by` add `by`: `{key: {value: {'records': count, **metrics}}}`.
    """
    return EvaluationResults(pairs, by).compute_metrics()


def compute_metrics_by_file(pairs: Sequence[Pair], by: GroupKeys | None = None) -> Metrics:
    """Like `compute_metrics`, plus `<file>/<metric>` keys if `pairs` come from several files."""
    pairs_by_file = defaultdict(list)
    for record, prediction in pairs:
        pairs_by_file[record.source].append((record, prediction))
    metrics = compute_metrics(pairs, by)
    if len(pairs_by_file) > 1:
        names = shorten_file_names(list(pairs_by_file))
        for name, subset in zip(names, pairs_by_file.values(), strict=True):
            metrics |= {f'{name}/{key}': value for key, value in compute_metrics(subset).items()}
    return metrics


def shorten_file_names(files: list[str]) -> list[str]:
    """Return the shortest distinct names of `files`: 'testA', or 'refcoco/testA' if needed."""
    components = [Path(file).with_suffix('').parts for file in files]
    for length in range(1, max(map(len, components)) + 1):
        names = ['/'.join(parts[-length:]) for parts in components]
        if len(set(names)) == len(files):
            return names
    return files


def check_threshold(value: object, name: str) -> None:
    """Raise an InputError that refers to `name` unless `value` is a number from 0 to 1."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_real and 0 <= cast(float, value) <= 1):
        raise InputError(f'{name} is {value!r}; it must be a number from 0 to 1')


def choose_threshold(pairs: Iterable[Pair]) -> float | None:
    """Return the threshold that minimizes FNR^2 + FPR^2, which is independent of class balance.

    It is the midpoint of two scores. Return None if `pairs` have only one class or one score.
    """
    samples = sorted((p.score, bool(record.boxes)) for record, p in pairs if p.score is not None)
    positive_count = sum(label for _, label in samples)
    negative_count = len(samples) - positive_count
    if not (positive_count and negative_count):
        return None
    ties = [(score, [s[1] for s in tied]) for score, tied in groupby(samples, lambda s: s[0])]
    false_negatives, false_positives, candidates = 0, negative_count, []
    for (score, labels), (next_score, _) in pairwise(ties):
        false_negatives += sum(labels)
        false_positives -= len(labels) - sum(labels)
        cost = (false_negatives / positive_count) ** 2 + (false_positives / negative_count) ** 2
        candidates.append((cost, (score + next_score) / 2))
    return min(candidates)[1] if candidates else None


def parse_group_keys(by: GroupKeys | None) -> list[str]:
    """Normalize `by`, which is one record key or several, to a list without duplicates."""
    keys = list(by) if isinstance(by, list | tuple) else [] if by is None else [by]
    if not all(isinstance(key, str) for key in keys):
        raise InputError(f'by is {quote_value(by)}; expected a record key or a list of keys')
    return list(dict.fromkeys(map(str, keys)))


def get_group_value(record: Record, key: str) -> str:
    """Return `key` of `record` as a string, deriving `targets`, `target_size` or `text_length`."""
    value = getattr(record, key) if key in RECORD_KEYS else record.extra.get(key)
    if value is not None:
        return str(value) if isinstance(value, str) or type(value) is int else _encode_json(value)
    boxes = record.boxes or ()
    if key == 'targets':
        return ('none', 'one', 'several')[min(len(boxes), 2)]
    if key == 'target_size':
        area = sum([(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes])
        return _SIZE_GROUPS[bisect_right(_SIZE_BOUNDARIES, area / len(boxes))] if boxes else 'none'
    if key == 'text_length':
        return _LENGTH_GROUPS[bisect_right(_LENGTH_BOUNDARIES, len(record.text.split()))]
    return _MISSING_GROUP


def check_group_key(key: str, values: Iterable[str]) -> None:
    """Raise InputError if the `values` from `get_group_value` show that no record has `key`."""
    if all(value == _MISSING_GROUP for value in values):
        raise InputError(f'no record has the key {quote_value(key)} to group by')


def _evaluate_prediction(record: Record, prediction: Prediction) -> Outcome:
    if (targets := record.boxes) is None:
        raise InputError(f'{record.location}: "boxes" is missing, so the record cannot be scored')
    if not targets:
        return _FALSE_POSITIVE if prediction.present else _TRUE_NEGATIVE
    if len(targets) > MAX_TARGETS:
        reason = f'the record has {len(targets):,} boxes; at most {MAX_TARGETS:,} can be scored'
        raise InputError(reason, location=record.location)
    boxes, candidate = prediction.boxes, prediction.candidate
    iou = 0.0 if candidate is None else float(max([compute_box_iou(candidate, t) for t in targets]))
    return Outcome(
        is_positive=True,
        is_true_positive=bool(prediction.present),
        is_correct=iou > HIT_IOU_THRESHOLD and has_perfect_matching(boxes, targets),
        # GIoU never exceeds IoU.
        is_grec_correct=iou >= GREC_GIOU_THRESHOLD and has_grec_matching(boxes, targets),
        is_hit=iou > HIT_IOU_THRESHOLD,
        is_hit_75=iou > 0.75,
        is_hit_90=iou > 0.9,
        iou=iou,
    )


def _compute_auroc(outcomes: Sequence[Outcome], scores: Sequence[float | None]) -> float | None:
    """Return the AUROC in percent by the Mann-Whitney U statistic, in which a tie counts half."""
    positives: list[float] = []
    negatives: list[float] = []
    for outcome, score in zip(outcomes, scores, strict=True):
        if score is None:
            return None
        (positives if outcome.is_positive else negatives).append(score)
    if not (positives and negatives):
        return None
    negatives.sort()
    u_statistic = sum(bisect_left(negatives, s) + bisect_right(negatives, s) for s in positives) / 2
    return 100 * u_statistic / (len(positives) * len(negatives))


def _sort_group_values(values: Iterable[str]) -> list[str]:
    """Sort sizes and lengths in ascending order, then the rest alphabetically, missing last."""
    rank = {value: index for index, value in enumerate((*_SIZE_GROUPS, *_LENGTH_GROUPS))}
    return sorted(values, key=lambda v: (v == _MISSING_GROUP, rank.get(v, len(rank)), v))
