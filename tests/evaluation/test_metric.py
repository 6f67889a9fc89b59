import pytest

from irvg_mm.errors import IrvgError
from irvg_mm.evaluation import GroundingMetric
from irvg_mm.records import Prediction, Record, read_predictions
from irvg_mm.structures import ExpressionResult

BOX = (0.0, 0.0, 10.0, 10.0)


def make_result(index, has_target, score):
    record = Record('a.jpg', f'text {index}', (BOX,) if has_target else ())
    return ExpressionResult(
        index, record, Prediction('a.jpg', record.text, score >= 0.5, score, BOX)
    )


def evaluate_results(results, **options):
    metric = GroundingMetric(**options)
    metric.dataset_meta = {'num_expressions': 3}
    metric.process(None, [{'result': result} for result in results])
    return metric.evaluate(size=1)


def test_metric_deduplicates_results_and_writes_record_order(tmp_path):
    results = [make_result(2, False, 0.3), make_result(0, True, 0.9), make_result(1, True, 0.1)]
    metrics = evaluate_results([*results, results[0]], out_file=tmp_path / 'out.jsonl')
    assert metrics == pytest.approx(
        dict(acc=100, r_fad=100, r_mix=200 / 3, t_acc=50, auroc=50, grec_precision=200 / 3)
        | dict.fromkeys(('acc@0.75', 'acc@0.9', 'miou'), 100)
    )
    predictions = read_predictions(tmp_path / 'out.jsonl')
    assert [prediction.score for prediction in predictions] == [0.9, 0.1, 0.3]


def test_metric_rejects_missing_result():
    with pytest.raises(IrvgError, match='only 2 of 3'):
        evaluate_results(
            [make_result(0, True, 0.9), make_result(2, True, 0.9), make_result(2, True, 0.9)]
        )


def test_metric_groups_by_key():
    results = [make_result(0, True, 0.9), make_result(1, True, 0.1), make_result(2, False, 0.3)]
    rows = evaluate_results(results, by='targets')['by']['targets']
    assert {value: (row['records'], row['r_mix']) for value, row in rows.items()} == {
        'none': (1, 100),
        'one': (2, 50),
    }
