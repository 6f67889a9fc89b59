from statistics import NormalDist

import numpy as np
import pytest

from irvg_mm.records import METRICS, Prediction, Record, compute_metrics
from irvg_mm.records.comparing import compare
from irvg_mm.records.intervals import bootstrap_intervals

BOX, DISJOINT_BOX = (0.0, 0.0, 10.0, 10.0), (20.0, 20.0, 30.0, 30.0)


def make_pair(image_id, is_positive=True, is_hit=True, score=1.0):
    record = Record(f'{image_id:03}.jpg', 'it', (BOX,) if is_positive else ())
    return record, Prediction(
        record.image, 'it', score >= 0.5, score, BOX if is_hit else DISJOINT_BOX
    )


def test_bootstrap_intervals_match_binomial_interval():
    intervals = bootstrap_intervals([make_pair(n, is_hit=n % 2) for n in range(400)])
    # The 95% half-width is 1.96 * 50 / sqrt(400).
    assert intervals['acc'] == pytest.approx((50 - 4.9, 50 + 4.9), abs=0.6)
    assert intervals['r_fad'] is intervals['auroc'] is None


def test_bootstrap_intervals_are_invariant_to_repeated_records():
    pairs = [make_pair(n, is_hit=n % 3) for n in range(30)]
    assert bootstrap_intervals(pairs * 5)['acc'] == pytest.approx(bootstrap_intervals(pairs)['acc'])


def test_bootstrap_intervals_are_undefined_for_one_image():
    assert not any(bootstrap_intervals([make_pair(0), make_pair(0, is_hit=False)]).values())


def test_bootstrap_intervals_match_binomial_interval_with_clustered_images():
    intervals = bootstrap_intervals([make_pair(n, is_hit=n % 2) for n in range(10_000)])
    # The 95% half-width is 1.96 * 50 / sqrt(10_000).
    assert intervals['acc'] == pytest.approx((50 - 0.98, 50 + 0.98), abs=0.07)


def test_bootstrap_intervals_are_wide_for_perfect_score_on_few_images():
    assert bootstrap_intervals([make_pair(n) for n in range(20)])['acc'] == pytest.approx(
        (82, 100), abs=1
    )


def simulate_pairs(rng, image_effects):
    """Simulate three positives and two negatives per image, with intra-image correlation 0.5."""
    logits = (image_effects[:, None, :] + rng.normal(size=(len(image_effects), 5, 2))) / 2**0.5
    pairs = []
    for image_id, image_logits in enumerate(logits.tolist()):
        for index, (box_logit, score_logit) in enumerate(image_logits):
            score = NormalDist().cdf((score_logit + 0.6) * (1 if index < 3 else -1))
            record = Record(str(image_id), 'it', (BOX,) if index < 3 else ())
            box = (0.0, 0.0, 10.0, 10 * NormalDist().cdf(box_logit + 0.7))
            pairs.append((record, Prediction(record.image, 'it', score >= 0.5, score, box)))
    return pairs


def test_bootstrap_intervals_match_naive_bootstrap():
    rng = np.random.default_rng(1)
    pairs = simulate_pairs(rng, rng.normal(size=(100, 2)))
    resamples = rng.integers(100, size=(200, 100))
    replicates = [
        compute_metrics(p for n in image_ids for p in pairs[5 * n : 5 * n + 5])
        for image_ids in resamples
    ]
    for name, (low, high) in bootstrap_intervals(pairs).items():
        # A 95% interval spans 2 * 1.96 standard errors.
        assert high - low == pytest.approx(3.92 * np.std([m[name] for m in replicates]), rel=0.15)


@pytest.fixture(scope='module')
def trials():
    """Two equally good models on each of 600 datasets of 25 images."""
    rng = np.random.default_rng(0)
    return [
        (simulate_pairs(rng, image_effects), simulate_pairs(rng, image_effects))
        for image_effects in rng.normal(size=(600, 25, 2))
    ]


def test_bootstrap_intervals_have_nominal_coverage(trials):
    runs = [run for trial in trials for run in trial]
    expected = compute_metrics(item for run in runs for item in run)
    intervals = [bootstrap_intervals(run) for run in runs]
    coverage = {n: np.mean([i[n][0] <= expected[n] <= i[n][1] for i in intervals]) for n in METRICS}
    assert all(0.93 <= rate <= 0.97 for rate in coverage.values()), coverage


def test_compare_has_nominal_false_positive_rate(trials):
    differences = [compare({'a': a, 'b': b}).contrasts['b'].differences for a, b in trials]
    rates = {name: np.mean([d[name].more_than_noise for d in differences]) for name in METRICS}
    assert all(0.025 <= rate <= 0.075 for rate in rates.values()), rates
    assert 0.04 <= np.mean(list(rates.values())) <= 0.06


@pytest.mark.parametrize(('fixed_count', 'is_significant'), [(0, False), (5, False), (10, True)])
def test_compare_requires_enough_changed_images(fixed_count, is_significant):
    runs = {'a': range(100, 200), 'b': range(100 - fixed_count, 200)}
    result = compare(
        {k: [make_pair(n, is_hit=n in hit_ids) for n in range(200)] for k, hit_ids in runs.items()}
    )
    contrast = result.contrasts['b']
    assert (contrast.fixed, contrast.broken, contrast.differences['auroc']) == (
        fixed_count,
        0,
        None,
    )
    assert contrast.differences['acc'].difference == fixed_count / 2
    assert contrast.differences['acc'].more_than_noise is is_significant
