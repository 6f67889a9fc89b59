from types import SimpleNamespace

import pytest
import torch

from irvg_mm.models.detectors.postprocess import _build_prediction
from irvg_mm.records import Record
from irvg_mm.structures import Expression, PredictionTensors


@pytest.mark.parametrize(
    ('model_threshold', 'mismatch_prob', 'expected'),
    [(0.5, 0.1, ()), (0.5, 0.6, ('dog',)), (0.95, 0.1, ('dog',))],
)
def test_raised_threshold_reports_only_failing_words(model_threshold, mismatch_prob, expected):
    tokenizer = SimpleNamespace(encode=lambda _: SimpleNamespace(offsets=[(0, 1), (2, 5)]))
    expression = Expression(Record('a.png', 'a dog', None), 'a dog', ())
    row = PredictionTensors._make(None for _ in PredictionTensors._fields)._replace(
        boxes=torch.full((4,), 0.5),
        scores=torch.tensor(0.91),
        doubts=torch.tensor([0, mismatch_prob]),
    )
    prediction = _build_prediction(expression, (10, 10), row, model_threshold, tokenizer)
    assert prediction.with_threshold(0.97).unmatched == expected
