from irvg_mm.records import Prediction
from irvg_mm.visualization.text import format_prediction


def test_format_prediction_without_unmatched_word_names_threshold():
    prediction = Prediction('a.jpg', 'a dog', True, 0.91, (10, 10, 40, 40)).with_threshold(0.97)
    expected = '"a dog": not present: below the threshold  score 0.91'
    assert format_prediction(prediction.to_json()) == expected


def test_format_prediction_lists_every_box():
    second = ((60, 10, 90, 40), 0.7)
    prediction = Prediction(
        'a.jpg', 'both', True, 0.9, (10, 10, 40, 40), other_detections=(second,)
    )
    expected = '"both": [10, 10, 40, 40]  score 0.90; [60, 10, 90, 40]  score 0.70'
    assert format_prediction(prediction.to_json()) == expected
