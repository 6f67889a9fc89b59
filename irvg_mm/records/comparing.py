"""Paired comparison of several runs' predictions on the same records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from irvg_mm.errors import InputError
from irvg_mm.records.intervals import ClusterBootstrap, Interval
from irvg_mm.records.metrics import METRICS, EvaluationResults, GroupKeys, Metrics, Pair


@dataclass(frozen=True)
class MetricDifference:
    """A run's metric minus the baseline's.

    Attributes:
        difference: In percentage points.
        interval: The 95% confidence interval, or None with a single image.
        more_than_noise: Whether `interval` excludes zero.
    """

    difference: float
    interval: Interval | None
    more_than_noise: bool

    @property
    def conclusion(self) -> str:
        """The direction and significance of the difference, as shown in tables."""
        if self.more_than_noise:
            return f'{"better" if self.difference > 0 else "worse"}, more than noise'
        if self.interval is None:
            return 'too few images to tell'
        return 'within noise' if any(self.interval) else 'no difference'


@dataclass(frozen=True)
class Contrast:
    """One run compared with the baseline.

    Attributes:
        differences: For each of `METRICS`; None if it is undefined for either run.
        fixed: The number of records that only this run predicts correctly, as defined by `r_mix`.
        broken: The number of records that only the baseline predicts correctly.
    """

    differences: dict[str, MetricDifference | None]
    fixed: int
    broken: int


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. The fields are the keys of `irvg compare --json`.

    Attributes:
        baseline: The name of the first run.
        records: The number of records.
        metrics: The metrics of each run.
        contrasts: The contrast of each run except the baseline.
        by: The comparison of each group of records, by key and value.
    """

    baseline: str
    records: int
    metrics: dict[str, Metrics]
    contrasts: dict[str, Contrast]
    by: dict[str, dict[str, 'Comparison']] = field(default_factory=dict)


def compare(runs: Mapping[str, Iterable[Pair]], by: GroupKeys | None = None) -> Comparison:
    """Compare each run with the first.

    Args:
        runs: (record, prediction) pairs by run name. All have the same records in the same order.
        by: Record keys to break the comparison down by.
    """
    if len(runs) < 2:
        raise InputError(f'a comparison requires at least two runs, got {len(runs)}')
    results = {name: EvaluationResults(pairs, by) for name, pairs in runs.items()}
    baseline, *other_names = results
    for name in other_names:
        if results[name].images != results[baseline].images:
            raise InputError(f'{name} and {baseline} must have the same records in the same order')
    bootstraps = {name: ClusterBootstrap(result) for name, result in results.items()}

    def compare_rows(rows: Sequence[int]) -> Comparison:
        metrics = {name: result.compute_subset_metrics(rows) for name, result in results.items()}
        contrasts = {}
        for name in other_names:
            intervals = bootstraps[name].compute_difference_intervals(bootstraps[baseline], rows)
            differences = {
                key: _subtract_metric(metrics[name][key], metrics[baseline][key], intervals[key])
                for key in METRICS
            }
            outcomes, base_outcomes = results[name].outcomes, results[baseline].outcomes
            changes = [outcomes[row].is_correct - base_outcomes[row].is_correct for row in rows]
            contrasts[name] = Contrast(differences, changes.count(1), changes.count(-1))
        return Comparison(baseline, len(rows), metrics, contrasts)

    groups = {
        key: {value: compare_rows(rows) for value, rows in rows_by_value.items()}
        for key, rows_by_value in results[baseline].groups.items()
    }
    return replace(compare_rows(results[baseline].rows), by=groups)


def _subtract_metric(
    value: float | None, baseline: float | None, interval: Interval | None
) -> MetricDifference | None:
    if value is None or baseline is None:
        return None
    excludes_zero = bool(interval and interval[0] * interval[1] > 0)
    return MetricDifference(value - baseline, interval, excludes_zero)
