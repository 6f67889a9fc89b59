import pytest

from irvg_mm.errors import InputError, InvertedBoxError
from irvg_mm.records import Prediction, Record
from irvg_mm.visualization.report.analysis import Outcome, classify_prediction

VALID_LINE = {'image': 'a.jpg', 'text': 'a teal kettle', 'boxes': [[1, 2, 30, 40]]}
BOX_A, BOX_B = (0, 0, 10, 10), (20, 0, 30, 10)
TWO_BOXES = Prediction('a.jpg', 'it', True, 0.9, BOX_A, other_detections=((BOX_B, 0.6),))


@pytest.mark.parametrize(
    ('overrides', 'expected_message'),
    [
        ({'text': ' \t'}, '"text" is empty'),
        ({'text': 7}, '"text" must be a string'),
        ({'text': 'a\ud800'}, 'U+D800'),
        ({'image': ''}, '"image" is empty'),
        ({'image': 'a\0'}, 'U+0000'),
        ({'Text': 'another'}, 'given twice'),
        ({'boxes': None}, '[] for an absent target'),
        ({'boxes': [1, 2, 3, 4]}, 'write [[1, 2, 3, 4]]'),
        ({'boxes': [[]]}, 'four numbers'),
        ({'boxes': [[0, 0, True, True]]}, 'four numbers'),
        ({'boxes': [['0', '0', '1', '1']]}, 'four numbers'),
        ({'boxes': [[5, 0, 4, 9]]}, 'inverted'),
        ({'boxes': [[0, 5, 9, 4]]}, 'inverted'),
        ({'boxes': [[5, 0, 5, 9]]}, 'no area'),
        ({'boxes': [[0, 0, float('nan'), 9]]}, 'finite'),
        ({'boxes': [[0, 0, 10**400, 9]]}, 'finite'),
        ({'width': 0}, 'positive integer'),
        ({'width': True}, 'positive integer'),
        ({'height': 1.5}, 'positive integer'),
        ({'height': float('inf')}, 'positive integer'),
        ({'kind': 3}, '"kind" must be a string'),
    ],
)
def test_record_reports_location_and_reason_of_invalid_value(overrides, expected_message):
    with pytest.raises(InputError, match=r'^f\.jsonl:12: ') as caught:
        Record.from_json(VALID_LINE | overrides, 'f.jsonl', 12)
    assert expected_message in str(caught.value) and len(str(caught.value)) < 200


def test_record_distinguishes_unlabeled_from_absent():
    unlabeled_line = {'image': 'a.jpg', 'text': 'a teal kettle'}
    with pytest.raises(InputError, match='"boxes" is missing'):
        Record.from_json(unlabeled_line, 'f', 1)
    unlabeled = Record.from_json(unlabeled_line, 'f', 1, require_boxes=False)
    assert unlabeled.boxes is None and unlabeled.to_json() == unlabeled_line
    assert Record.from_json(unlabeled_line | {'boxes': []}, 'f', 1).to_json()['boxes'] == []


def test_record_normalizes_windows_paths_and_key_case():
    line = {'Image': 'x\\a.jpg', 'TEXT': 'a\\b', 'Boxes': [], 'Width': 64.0, 'Note': 1}
    record = Record.from_json(line, 'f', 3)
    assert record == Record('x/a.jpg', 'a\\b', (), width=64, extra={'Note': 1})
    assert record.location == 'f:3'


def test_record_preserves_optional_and_unknown_keys():
    line = VALID_LINE | {
        'width': 64,
        'height': 48,
        'kind': 'swap',
        'source': 'mine',
        'line': [None],
    }
    assert Record.from_json(line, 'f', 1).to_json() == line


def test_record_raises_inverted_box_error_with_fields():
    with pytest.raises(InvertedBoxError) as caught:
        Record.from_json(VALID_LINE | {'boxes': [[5, 0, 4, 9]]}, 'f', 3)
    assert caught.value.location == 'f:3'
    assert caught.value.reason.startswith('box [5, 0, 4, 9] is inverted')


def test_prediction_round_trips_multiple_boxes():
    line = TWO_BOXES.to_json()
    assert (line['boxes'], line['scores']) == ([list(BOX_A), list(BOX_B)], [0.9, 0.6])
    assert Prediction.from_json(line) == TWO_BOXES


def test_prediction_accepts_line_without_scores():
    prediction = Prediction('a.jpg', 'it', True, 0.9, BOX_A)
    legacy_line = {key: value for key, value in prediction.to_json().items() if key != 'scores'}
    assert Prediction.from_json(legacy_line) == prediction


@pytest.mark.parametrize('scores', [[0.9], [0.9, 2], [0.9, True], 0.9, None])
def test_prediction_requires_one_score_per_box(scores):
    with pytest.raises(InputError, match='"scores" must contain'):
        Prediction.from_json(TWO_BOXES.to_json() | {'scores': scores})


def test_with_threshold_accepts_prediction_without_box():
    line = {'image': 'a.jpg', 'text': 'it', 'boxes': [], 'score': 0.2}
    prediction = Prediction.from_json(line).with_threshold(0)
    records = [Record('a.jpg', 'it', boxes) for boxes in ((), (BOX_A,))]
    outcomes = [classify_prediction(record, prediction).outcome for record in records]
    assert outcomes == [Outcome.FALSE_ALARM_ACCEPTED, Outcome.WRONG_OBJECT]
