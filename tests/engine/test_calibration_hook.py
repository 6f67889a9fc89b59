import pytest

from irvg_mm.apis.model_zoo import load_model
from irvg_mm.apis.train import evaluate, train
from irvg_mm.errors import InputError
from irvg_mm.records import Prediction, Record
from irvg_mm.records.metrics import choose_threshold

BOX = (0, 0, 9, 9)


def make_pairs(target_scores, absent_scores):
    boxes_and_scores = [((BOX,), score) for score in target_scores]
    boxes_and_scores += [((), score) for score in absent_scores]
    return [
        (Record('a', 'it', boxes), Prediction('a', 'it', True, score, BOX))
        for boxes, score in boxes_and_scores
    ]


def test_choose_threshold_balances_error_rates_regardless_of_class_counts():
    assert choose_threshold(make_pairs([0.8, 0.9], [0.1, 0.2])) == 0.5
    for repeat_count in (1, 50):
        pairs = make_pairs([0.1, 0.6, 0.7, 0.9], [0.2, 0.3, 0.4, 0.8] * repeat_count)
        assert choose_threshold(pairs) == pytest.approx(0.5)
    assert choose_threshold(make_pairs([0.8], [])) is choose_threshold(make_pairs([1], [1])) is None


def test_calibrated_threshold_is_saved_and_overridable(make_tiny_config, tmp_path):
    runner = train(make_tiny_config(tmp_path, **{'val_evaluator.calibrate': True}))
    threshold, last_checkpoint = runner.model.presence_threshold, tmp_path / 'epoch_2.pth'
    assert threshold != 0.5 and load_model(last_checkpoint).model.presence_threshold == threshold

    def evaluate_with(**overrides):
        return evaluate(make_tiny_config(tmp_path / 'test', **overrides), last_checkpoint)

    assert evaluate_with() == evaluate_with(**{'model.presence_threshold': threshold})
    assert evaluate_with(**{'model.presence_threshold': 0.0})['t_acc'] == 100
    assert evaluate_with(**{'model.presence_threshold': 1.0})['t_acc'] == 0


def test_evaluate_rejects_calibration_on_test_set(make_tiny_config, checkpoint, tmp_path):
    with pytest.raises(InputError, match='must not calibrate'):
        evaluate(make_tiny_config(tmp_path, **{'test_evaluator.calibrate': True}), checkpoint)
