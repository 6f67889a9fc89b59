import json
import subprocess
import sys

import numpy as np
import pytest

from irvg_mm.errors import InputError
from irvg_mm.records import Prediction, Record
from irvg_mm.records.metrics import EvaluationResults
from irvg_mm.utils.fileio import has_embedded_checksum
from irvg_mm.visualization.report import check_report_path, write_report
from irvg_mm.visualization.report.analysis import (
    Outcome,
    classify_prediction,
    compute_threshold_curve,
    estimate_threshold,
)

LEFT, RIGHT, FAR = (0, 0, 10, 10), (20, 0, 30, 10), (50, 50, 60, 60)


def make_pair(gt_boxes, boxes, score=0.9, image='a.png', **record_fields):
    candidate, *remaining = boxes or [LEFT]
    detections = tuple((box, score) for box in remaining)
    prediction = Prediction(
        image, 'a mug', bool(boxes), score, candidate, other_detections=detections
    )
    return Record(image, 'a mug', tuple(gt_boxes), **record_fields), prediction


def render_report(directory, runs, **options):
    """Return the HTML and its embedded JSON."""
    write_report(directory / 'report.html', runs, **options)
    html = (directory / 'report.html').read_text()
    return html, json.loads(html.partition('application/json">')[2].partition('</script>')[0])


def get_descriptions(data):
    return [case['predictions'][0]['description'] for case in data['cases']]


@pytest.mark.parametrize(
    ('gt_boxes', 'boxes', 'expected'),
    [
        ([], [LEFT], Outcome.FALSE_ALARM_ACCEPTED),
        ([], [], Outcome.FALSE_ALARM_REJECTED),
        ([LEFT], [], Outcome.TARGET_REJECTED),
        ([LEFT], [RIGHT], Outcome.WRONG_OBJECT),
        ([LEFT], [(0, 0, 10, 0.9)], Outcome.WRONG_OBJECT),
        ([LEFT], [(0, 0, 10, 5)], Outcome.LOOSE_BOX),
        ([LEFT], [(0, 0, 10, 5.1)], Outcome.TARGET_FOUND),
        ([LEFT], [LEFT, RIGHT], Outcome.TOO_MANY_BOXES),
        ([LEFT, RIGHT], [RIGHT], Outcome.TOO_FEW_BOXES),
        ([LEFT, RIGHT], [FAR], Outcome.WRONG_OBJECT),
        ([LEFT, RIGHT], [LEFT, LEFT], Outcome.WRONG_OBJECT),
        ([LEFT, RIGHT], [RIGHT, LEFT], Outcome.TARGET_FOUND),
    ],
)
def test_classify_prediction_returns_outcome(gt_boxes, boxes, expected):
    assert classify_prediction(*make_pair(gt_boxes, boxes)).outcome is expected


def test_threshold_curve_matches_hand_computed_points():
    targets = [make_pair([LEFT], [LEFT], 0.9), make_pair([LEFT], [], 0.3)]
    false_alarms = [make_pair([], [], 0.3), make_pair([], [], 0.1)]
    expected = [(0, 100, 0, 50), (0.2, 100, 50, 75), (0.6, 50, 100, 75), (1, 0, 100, 50)]
    assert compute_threshold_curve(targets + false_alarms) == expected
    assert compute_threshold_curve(targets) == []


def test_threshold_curve_matches_metrics_at_each_threshold():
    generator = np.random.default_rng(0)
    choices = [[], [LEFT], [RIGHT], [LEFT, RIGHT]]
    pairs = [
        make_pair(choices[gt_index], choices[index], score)
        for (gt_index, index), score in zip(
            generator.integers(4, size=(60, 2)),
            [0, 1, 1, 1e-30, 0.5, np.nextafter(0.5, 1), *generator.random(54)],
            strict=True,
        )
    ]
    curve = compute_threshold_curve(pairs)
    assert len(curve) == 59
    for threshold, *values in curve:
        results = EvaluationResults([(r, p.with_threshold(threshold)) for r, p in pairs])
        metrics = results.compute_metrics()
        assert values == pytest.approx([metrics[name] for name in ('t_acc', 'r_fad', 'r_mix')])


@pytest.mark.parametrize(
    ('absent_score', 'present_score', 'expected'),
    [(0.499, 0.503, 0.5), (0.44, 0.53, 0.5), (0.41, 0.5, 0.5), (0.5, 0.52, 0.51), (0.6, 0.5, None)],
)
def test_estimate_threshold_returns_shortest_decimal(absent_score, present_score, expected):
    pairs = [make_pair([], [], absent_score), make_pair([], [LEFT], present_score)]
    assert estimate_threshold(pairs) == expected


@pytest.mark.parametrize(
    ('root_name', 'expected'), [('.', 'data/left/a.png'), ('elsewhere', 'left/a.png')]
)
def test_report_contains_no_absolute_path(tmp_path, root_name, expected):
    images = [str(tmp_path / 'data' / name / 'a.png') for name in ('left', 'right')]
    pairs = [make_pair([LEFT], [LEFT], image=image) for image in images]
    runs = {'old': pairs, 'new': pairs}
    html, data = render_report(tmp_path, runs, by='image', image_root=tmp_path / root_name)
    assert tmp_path.name not in html
    assert ['image', expected] in data['cases'][0]['attributes']


def test_check_report_path_requires_html_suffix():
    check_report_path('report.HTML')
    with pytest.raises(InputError, match=r'ends in \.html'):
        check_report_path('report.pdf')


def test_report_marks_threshold_as_estimate_unless_given(tmp_path):
    pairs = [make_pair([LEFT], [LEFT], 0.9), make_pair([LEFT], [], 0.8), make_pair([], [], 0.1)]
    html, data = render_report(tmp_path, {'model': pairs})
    assert 'In use: about 0.9, an estimate' in html
    expected = 'Not present, with a score of 0.80. Its candidate has IoU 1.00.'
    assert get_descriptions(data)[1] == expected
    html, _ = render_report(tmp_path, {'model': pairs}, threshold=0.801)
    assert 'In use: 0.801.' in html
    assert 'score 0.800 is below the threshold 0.801' in html
    assert has_embedded_checksum(tmp_path / 'report.html')


def test_report_omits_curve_without_scores(tmp_path):
    record, prediction = make_pair([LEFT], [], None)
    prediction.candidate = None
    pairs = [(record, prediction), make_pair([], [LEFT], None)]
    html, data = render_report(tmp_path, {'model': pairs})
    assert 'A curve needs scores' in html
    assert get_descriptions(data) == ['Not present.', 'Present.']


def test_case_selection_keeps_severe_and_rare_cases_within_image_limit(tmp_path):
    pairs = [make_pair([], [LEFT], 0.5 + i / 4000, f'{i}.png', kind='noun') for i in range(2000)]
    pairs += [make_pair([LEFT], [LEFT], image=f'correct{i}.png') for i in range(1000)]
    pairs.append(make_pair([], [LEFT], 0.5, 'rare.png', kind='count'))
    pairs.append(make_pair([LEFT], [RIGHT], image='wrong.png'))
    loaded_images = []

    def load_image(record):
        loaded_images.append(record.image)
        return np.zeros((8, 8, 3), np.uint8)

    html, data = render_report(tmp_path, {'model': pairs}, load_image=load_image)
    expected_sizes = {'0:FALSE_ALARM_ACCEPTED': 2001, '0:TARGET_FOUND': 1000, '0:WRONG_OBJECT': 1}
    assert data['group_sizes'] == expected_sizes
    assert len(data['cases']) == len(loaded_images) == 500
    most_severe = {f'{i}.png' for i in range(1650, 2000)}
    assert {'rare.png', 'wrong.png', 'correct0.png', *most_severe} < set(loaded_images)
    assert 'contains 500 of 3,002 cases' in html


def test_case_selection_covers_breakdown_rows_within_case_limit(tmp_path):
    pairs = [make_pair([], [LEFT], extra={'site': i % 60}) for i in range(2400)]
    pairs += [make_pair([], [LEFT], 0.5, extra={'site': 'low-severity'}) for _ in range(41)]
    html, data = render_report(tmp_path, {'model': pairs}, by='site')
    assert (len(data['cases']), len(data['images'])) == (2000, 1)
    assert sum(['site', 'low-severity'] in case['attributes'] for case in data['cases']) == 10
    assert '50 largest of 61 groups' in html


def test_failed_write_keeps_previous_report(tmp_path):
    pairs = [make_pair([LEFT], [LEFT])]
    html, _ = render_report(tmp_path, {'first': pairs})
    with pytest.raises(InputError, match='same records'):
        render_report(tmp_path, {'first': pairs, 'second': [make_pair([RIGHT], [LEFT])]})
    assert [path.read_text() for path in tmp_path.iterdir()] == [html]


def test_visualization_imports_neither_torch_nor_mmengine():
    code = (
        'import sys, irvg_mm.visualization.report, irvg_mm.visualization.video;'
        'sys.exit("torch" in sys.modules or "mmengine" in sys.modules)'
    )
    subprocess.run([sys.executable, '-c', code], check=True)
