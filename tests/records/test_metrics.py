from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irvg_mm.errors import InputError
from irvg_mm.records import (
    Prediction,
    Record,
    compute_metrics,
    compute_metrics_by_file,
)
from irvg_mm.records.tables import format_metrics
from irvg_mm.utils.boxes import compute_box_iou

BOX, DISJOINT_BOX = (0, 0, 10, 10), (20, 20, 30, 30)
A, B, C = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)
POSITIVE, NEGATIVE = Record('a.jpg', 'it', (BOX,)), Record('a.jpg', 'it', ())


def make_prediction(probability, box=BOX):
    return Prediction('a.jpg', 'it', probability >= 0.5, probability, box)


def test_r_mix_requires_iou_above_one_half():
    assert compute_metrics([(POSITIVE, make_prediction(1, (0, 0, 10, 5)))])['r_mix'] == 0
    assert compute_metrics([(POSITIVE, make_prediction(1, (0, 0, 10, 5.01)))])['r_mix'] == 100


def test_compute_metrics_matches_equation_4():
    positives = [
        make_prediction(0.9),
        make_prediction(0.8),
        make_prediction(0.7, DISJOINT_BOX),
        make_prediction(0.6, DISJOINT_BOX),
        make_prediction(0.2),
    ]
    negatives = [make_prediction(0.1), make_prediction(0.2), make_prediction(0.75)]
    metrics = compute_metrics(
        [(POSITIVE, p) for p in positives] + [(NEGATIVE, p) for p in negatives]
    )
    assert metrics == pytest.approx(
        {
            'acc': 100 * 3 / 5,  # The last candidate hits although it is predicted absent.
            'r_fad': 100 * 2 / 3,
            'r_mix': 100 * (2 + 2) / (3 + 5),
            't_acc': 100 * 4 / 5,
            'auroc': 100 * (3 + 3 + 2 + 2 + 1.5) / 15,
            'grec_precision': 100 * (2 + 2) / (3 + 5),
            **dict.fromkeys(('acc@0.75', 'acc@0.9', 'miou'), 100 * 3 / 5),
        }
    )


def test_strict_metrics_match_known_values():
    # The IoUs are 1, 0.9, 0.8, 0.75 and 0.2; the negative does not contribute.
    pairs = [(POSITIVE, make_prediction(0.1, (0, 0, 10, height))) for height in (10, 9, 8, 7.5, 2)]
    metrics = compute_metrics([*pairs, (NEGATIVE, make_prediction(0.9))])
    assert [metrics[name] for name in ('acc', 'acc@0.75', 'acc@0.9')] == [80, 60, 20]
    assert metrics['miou'] == pytest.approx(73)


def get_pixels(x1, y1, x2, y2):
    return set(product(range(x1, x2), range(y1, y2)))


def make_box_strategy(low, high):
    return st.tuples(*[st.integers(*low)] * 2, *[st.integers(*high)] * 2)


SIMILAR_BOXES = make_box_strategy((0, 2), (9, 11))


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    st.lists(
        st.tuples(SIMILAR_BOXES, st.lists(SIMILAR_BOXES, min_size=1, max_size=3)),
        min_size=1,
        max_size=5,
    )
)
def test_strict_metrics_match_pixel_counting(cases):
    best_ious = [
        max(
            len(get_pixels(*b) & get_pixels(*t)) / len(get_pixels(*b) | get_pixels(*t))
            for t in targets
        )
        for b, targets in cases
    ]
    metrics = compute_metrics(
        (Record('a.jpg', 'it', tuple(targets)), make_prediction(1, b)) for b, targets in cases
    )
    assert metrics['miou'] == pytest.approx(100 * sum(best_ious) / len(best_ious))
    for threshold in (0.75, 0.9):
        assert metrics[f'acc@{threshold}'] == 100 * sum(
            value > threshold for value in best_ious
        ) / len(best_ious)


def test_breakdown_orders_sizes_and_lengths():
    sizes_and_word_counts = ((96, 11), (95, 10), (32, 3), (31, 2), (31, 1))
    records = [
        Record('a.jpg', 'it ' * n, ((0, 0, size, size),)) for size, n in sizes_and_word_counts
    ]
    by = compute_metrics(
        [(r, make_prediction(1)) for r in (*records, NEGATIVE)], ['target_size', 'text_length']
    )['by']
    assert [[(value, m['records']) for value, m in rows.items()] for rows in by.values()] == [
        [('small', 2), ('medium', 2), ('large', 1), ('none', 1)],
        [('1-2 words', 3), ('3-5 words', 1), ('6-10 words', 1), ('11+ words', 1)],
    ]


def test_compute_metrics_returns_none_for_undefined_metrics():
    assert (
        list(compute_metrics([(POSITIVE, make_prediction(1))]).values())
        == [100, None, 100, 100, None] + [100] * 4
    )
    assert (
        list(compute_metrics([(NEGATIVE, make_prediction(1))]).values())
        == [None, 0, 0, None, None, 0] + [None] * 3
    )


SCORE_LISTS = st.lists(st.sampled_from([0, 0.25, 0.5, 0.75, 1]), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(SCORE_LISTS, SCORE_LISTS)
def test_auroc_matches_pairwise_counting(targets, absent):
    u_statistic = sum((t > a) + (t == a) / 2 for t in targets for a in absent)
    pairs = [(POSITIVE, make_prediction(s)) for s in targets] + [
        (NEGATIVE, make_prediction(s)) for s in absent
    ]
    assert compute_metrics(pairs)['auroc'] == pytest.approx(
        100 * u_statistic / len(targets) / len(absent)
    )


@pytest.mark.parametrize(
    ('boxes', 'probability', 'expected_message'),
    [
        (None, 0, '"boxes" is missing'),
        ((), float('nan'), 'score is nan'),
    ],
)
def test_compute_metrics_reports_invalid_pair(boxes, probability, expected_message):
    with pytest.raises(InputError, match=f'^r:4: .*{expected_message}'):
        compute_metrics(
            [(Record('a.jpg', 'it', boxes, source='r', line=4), make_prediction(probability))]
        )


def test_compute_metrics_rejects_empty_input():
    with pytest.raises(InputError, match='no records'):
        compute_metrics([])


def test_compute_metrics_by_file_separates_files_and_false_alarm_kinds():
    def make_negative_pair(file, kind, probability):
        return Record('a.jpg', 'it', (), kind=kind, source=f'data/{file}.jsonl'), make_prediction(
            probability
        )

    pairs = [
        make_negative_pair('a/val', 'noun', 0),
        make_negative_pair('a/val', 'noun', 1),
        make_negative_pair('b/val', 'swap', 0),
    ]
    metrics = compute_metrics_by_file(pairs)
    assert (metrics['r_fad/noun'], metrics['r_fad/swap'], metrics['b/val/r_fad']) == (50, 100, 100)
    rows = [line.split()[:4] for line in format_metrics(metrics).splitlines()]
    assert rows[0] == ['a/val', 'b/val', 'all']
    assert rows[2] == ['r_fad', '50.00', '100.00', '66.67']
    assert rows[-1] == ['r_fad/swap', 'n/a', '100.00', '100.00']


def score_boxes(targets, boxes):
    others = tuple((other, 0.6) for other in boxes[1:])
    score = 0.9 if boxes else 0.1
    prediction = Prediction(
        'a.jpg', 'it', bool(boxes), score, (*boxes, A)[0], other_detections=others
    )
    return compute_metrics([(Record('a.jpg', 'it', tuple(targets)), prediction)])


@pytest.mark.parametrize(
    ('targets', 'boxes', 'acc', 'r_mix', 'grec'),
    [
        ([A, B], [B, A], 100, 100, 100),
        ([A, B], [B], 100, 0, 0),
        ([A, B], [A, A], 100, 0, 0),
        ([A, B], [C, A], 0, 0, 0),
        ([A], [A, B], 100, 0, 0),
        ([A], [(0, 0, 10, 5)], 0, 0, 100),  # IoU 0.5
        ([A], [(1.75, 1.75, 11.75, 11.75)], 100, 100, 0),  # IoU 0.52, GIoU 0.47
        # Greedy matching leaves the second box without a target.
        ([A, (3, 0, 13, 10)], [(1, 0, 11, 10), (-2, 0, 8, 10)], 100, 100, 0),
    ],
)
def test_multi_box_metrics_match_known_values(targets, boxes, acc, r_mix, grec):
    metrics = score_boxes(targets, boxes)
    assert (metrics['acc'], metrics['r_mix'], metrics['grec_precision']) == (acc, r_mix, grec)


def compute_reference_giou(a, b):
    pixels_a, pixels_b = get_pixels(*a), get_pixels(*b)
    hull = get_pixels(*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:]))
    return len(pixels_a & pixels_b) / len(pixels_a | pixels_b) - len(
        hull - pixels_a - pixels_b
    ) / len(hull)


def compute_reference_grec_f1(targets, boxes):
    """Repeatedly match the pair with the highest GIoU, until that is below 0.5."""
    if not targets:
        return float(not boxes)
    gious = {
        (b, t): compute_reference_giou(box, target)
        for b, box in enumerate(boxes)
        for t, target in enumerate(targets)
    }
    match_count = 0
    while gious and max(gious.values()) >= 0.5:
        row, column = max(gious, key=gious.get)
        gious = {(b, t): value for (b, t), value in gious.items() if b != row and t != column}
        match_count += 1
    return 2 * match_count / (len(boxes) + len(targets))


OVERLAPPING_BOXES = make_box_strategy((0, 3), (7, 10))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.tuples(OVERLAPPING_BOXES, OVERLAPPING_BOXES), max_size=4),
    st.sampled_from([(0, 0), (0, 0), (0, 1), (1, 0)]),
)
def test_multi_box_metrics_match_reference_implementations(pairs, drop_counts):
    targets, boxes = ([pair[i] for pair in pairs[drop_counts[i] :]] for i in (0, 1))
    metrics = score_boxes(targets, boxes)
    assert metrics['grec_precision'] == 100 * (compute_reference_grec_f1(targets, boxes) >= 1)
    assert metrics['r_mix'] == 100 * any(
        len(order) == len(targets)
        and all(value > 0.5 for value in map(compute_box_iou, order, targets))
        for order in permutations(boxes)
    )


def test_compute_metrics_matches_thousands_of_boxes_up_to_limit():
    boxes = tuple((3.0 * n, 0.0, 3.0 * n + 10, 10.0) for n in range(5001))
    others = tuple((box, 0.9) for box in reversed(boxes[1:1000]))
    prediction = Prediction('a.jpg', 'it', True, 0.9, boxes[0], other_detections=others)
    metrics = compute_metrics([(Record('a.jpg', 'it', boxes[:1000]), prediction)])
    assert metrics['r_mix'] == metrics['grec_precision'] == 100
    with pytest.raises(InputError, match='at most 5,000'):
        compute_metrics([(Record('a.jpg', 'it', boxes), prediction)])
