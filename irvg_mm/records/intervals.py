"""95% confidence intervals of the metrics, by a cluster bootstrap over images.

Images are resampled as units because the predictions for one image are correlated. Percentile
intervals would be too narrow with few images or near 100%. So the bootstrap only estimates the
variance, and the result is the Wilson interval, with Student's t, for the effective sample size.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from irvg_mm.records.metrics import (
    METRICS,
    RATIO_METRICS,
    EvaluationResults,
    Metrics,
    Outcome,
    Pair,
)

Interval = tuple[float, float]
Intervals = dict[str, Interval | None]

NUM_RESAMPLES = 1000
# More images than this are assigned to random clusters, which preserves the variance of the sum.
_MAX_CLUSTERS = 2000
# A sign test needs six differing images to reach p < 0.05.
_MIN_CHANGED_IMAGES = 6

_METRIC_NAMES = [*RATIO_METRICS, 'auroc']
# AUROC is expressed as two more ratios: the mean placement values of positives and of negatives.
_COLUMNS = [*Outcome._fields, 'positive_placement', 'negative_placement']
_RATIOS = [
    *RATIO_METRICS.values(),
    ('positive_placement', 'is_positive'),
    ('negative_placement', 'is_negative'),
]
_NUMERATOR_COLUMNS = [_COLUMNS.index(numerator) for numerator, _ in _RATIOS]
_DENOMINATOR_COLUMNS = [_COLUMNS.index(denominator) for _, denominator in _RATIOS]


class _Replicates(NamedTuple):
    """Bootstrap replicates of the M metrics in `_METRIC_NAMES`, as fractions.

    Attributes:
        estimates: (M,), the point estimates.
        deviations: (NUM_RESAMPLES, M), each replicate minus the point estimate.
        numerators: (num_images, M), the contribution of each image.
        image_counts: (M,), the number of contributing images, or 0 for an undefined metric.
    """

    estimates: np.ndarray
    deviations: np.ndarray
    numerators: np.ndarray
    image_counts: np.ndarray


class ClusterBootstrap:
    """Computes intervals for any rows of `results`. The same images give the same resamples."""

    def __init__(self, results: EvaluationResults) -> None:
        values = np.fromiter(chain.from_iterable(results.outcomes), float)
        self._outcomes = values.reshape(-1, len(Outcome._fields))
        self._scores = np.array(results.scores, float)  # None becomes NaN.
        images = sorted(set(results.images))
        shuffled_ids = np.random.default_rng(0).permutation(len(images)).tolist()
        id_by_image = dict(zip(images, shuffled_ids, strict=True))
        self._image_ids = np.array([id_by_image[image] for image in results.images])

    def compute_intervals(self, rows: Sequence[int]) -> Intervals:
        """Return the intervals over `rows` in percent; None if undefined or from a single image."""
        if (replicates := self._resample(rows)) is None:
            return dict.fromkeys(METRICS)
        p, image_counts = replicates.estimates, replicates.image_counts
        variance = _estimate_variance(replicates.deviations, image_counts)
        # With zero variance, each image counts as one observation.
        effective_size = np.where(variance > 1e-20, p * (1 - p) / (variance + 1e-30), image_counts)
        shrinkage = _get_t_quantile(image_counts) ** 2 / np.maximum(effective_size, 1e-9)
        center = (p + shrinkage / 2) / (1 + shrinkage)
        margin = np.sqrt(shrinkage * p * (1 - p) + shrinkage**2 / 4) / (1 + shrinkage)
        low, high = np.clip(center - margin, 0, p), np.clip(center + margin, p, 1)
        return _pack_intervals(low, high, image_counts)

    def compute_difference_intervals(
        self, baseline: 'ClusterBootstrap', rows: Sequence[int]
    ) -> Intervals:
        """Return paired intervals of these metrics minus those of `baseline`, over `rows`."""
        run, base = self._resample(rows), baseline._resample(rows)
        if run is None or base is None:
            return dict.fromkeys(METRICS)
        image_counts = np.minimum(run.image_counts, base.image_counts)
        difference = run.estimates - base.estimates
        # Only images on which the runs differ carry information about the variance.
        changed_counts = (abs(run.numerators - base.numerators) > 1e-12).sum(0).clip(1)
        has_few_changes = changed_counts < _MIN_CHANGED_IMAGES
        min_error = abs(difference) / np.where(has_few_changes, changed_counts**0.5, changed_counts)
        variance = _estimate_variance(run.deviations - base.deviations, image_counts)
        standard_error = np.maximum(variance**0.5, min_error)
        sample_sizes = np.minimum(changed_counts.clip(_MIN_CHANGED_IMAGES), image_counts)
        margin = _get_t_quantile(sample_sizes) * standard_error
        low, high = np.maximum(difference - margin, -1), np.minimum(difference + margin, 1)
        return _pack_intervals(low, high, image_counts)

    def _resample(self, rows: Sequence[int]) -> _Replicates | None:
        if len(rows) < 2:
            return None
        indices = np.asarray(rows)
        _, image_ids = np.unique(self._image_ids[indices], return_inverse=True)
        if not image_ids.any():
            return None
        outcomes, scores = self._outcomes[indices], self._scores[indices]
        is_positive = outcomes[:, _COLUMNS.index('is_positive')] > 0
        columns = chain(outcomes.T, _compute_placement_values(scores, is_positive))
        sums = np.stack([np.bincount(image_ids, column) for column in columns], 1)
        numerators, denominators = sums[:, _NUMERATOR_COLUMNS], sums[:, _DENOMINATOR_COLUMNS]
        totals = denominators.sum(0).clip(1)
        estimates = (numerators.sum(0) / totals).clip(0, 1)
        # Delta method: to first order, a ratio changes by the sum of its images' residuals.
        residuals = _merge_auroc_columns((numerators - estimates * denominators) / totals)
        cluster_count = min(len(sums), _MAX_CLUSTERS)
        cluster_starts = np.arange(cluster_count) * len(sums) // cluster_count
        weights = _sample_cluster_weights(cluster_count).astype(float)
        deviations = weights @ np.add.reduceat(residuals, cluster_starts)
        counts = (denominators > 0).sum(0)
        counts[-2] = 0 if np.isnan(scores).any() else counts[-2:].min()  # AUROC
        return _Replicates(
            estimates[:-1], deviations, _merge_auroc_columns(numerators), counts[:-1]
        )


def bootstrap_intervals(pairs: Sequence[Pair]) -> Intervals:
    """Return (low, high) in percent for each metric of the (record, prediction) `pairs`.

    An interval is None if the metric is undefined or depends on a single image.
    """
    results = EvaluationResults(pairs)
    return ClusterBootstrap(results).compute_intervals(results.rows)


def add_intervals(metrics: Metrics, results: EvaluationResults) -> Metrics:
    """Return the `metrics` of `results` with `intervals` added, also to each group under `by`."""
    bootstrap = ClusterBootstrap(results)
    intervals = bootstrap.compute_intervals(results.rows)
    for kind, rows in results.group_false_alarms(results.rows).items():
        intervals[f'r_fad/{kind}'] = bootstrap.compute_intervals(rows)['r_fad']
    by = {
        key: {
            value: group | {'intervals': bootstrap.compute_intervals(results.groups[key][value])}
            for value, group in groups.items()
        }
        for key, groups in metrics.get('by', {}).items()
    }
    return metrics | ({'by': by} if by else {}) | {'intervals': intervals}


def _compute_placement_values(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return DeLong's placement values (2, N): row 0 for positives and row 1 for negatives."""
    placements = np.zeros((2, len(scores)))
    for row, (mask, sign) in enumerate(((is_positive, 1), (~is_positive, -1))):
        values, opposite = sign * scores[mask], np.sort(sign * scores[~mask])
        rank_sums = opposite.searchsorted(values, 'left') + opposite.searchsorted(values, 'right')
        placements[row, mask] = rank_sums / max(2 * len(opposite), 1)
    return placements


def _merge_auroc_columns(columns: np.ndarray) -> np.ndarray:
    return np.column_stack([columns[:, :-2], columns[:, -2] + columns[:, -1]])


@lru_cache(64)
def _sample_cluster_weights(cluster_count: int) -> np.ndarray:
    """Return (NUM_RESAMPLES, cluster_count): how often each cluster occurs in each resample."""
    samples = np.random.default_rng(0).integers(cluster_count, size=(NUM_RESAMPLES, cluster_count))
    samples += np.arange(NUM_RESAMPLES)[:, None] * cluster_count
    counts = np.bincount(samples.ravel(), minlength=samples.size)
    return counts.astype(np.uint8).reshape(samples.shape)


def _estimate_variance(deviations: np.ndarray, image_counts: np.ndarray) -> np.ndarray:
    """Return the bootstrap variance of each metric, with Bessel's correction."""
    mean_squares = np.einsum('ij,ij->j', deviations, deviations) / NUM_RESAMPLES
    return mean_squares * image_counts / (image_counts - 1).clip(1)


def _get_t_quantile(sample_sizes: np.ndarray) -> np.ndarray:
    return stdtrit((sample_sizes - 1).clip(1), 0.975)


def _pack_intervals(low: np.ndarray, high: np.ndarray, image_counts: np.ndarray) -> Intervals:
    intervals = zip((100 * low).tolist(), (100 * high).tolist(), strict=True)
    items = zip(_METRIC_NAMES, intervals, image_counts, strict=True)
    return dict.fromkeys(METRICS) | {name: interval for name, interval, n in items if n > 1}
