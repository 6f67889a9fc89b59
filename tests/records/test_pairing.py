import random

import pytest

from irvg_mm.errors import InputError
from irvg_mm.records import Record, compute_metrics, score_files, write_jsonl, write_records
from irvg_mm.records.pairing import read_pairs

A, B = (5, 5, 20, 20), (30, 30, 50, 50)


@pytest.fixture
def write_and_read_pairs(tmp_path):
    def write_and_read(records, lines, **options):
        write_records(tmp_path / 'r', records)
        write_jsonl(tmp_path / 'p', lines)
        return read_pairs(tmp_path / 'r', tmp_path / 'p', **options)

    return write_and_read


def make_record(text, *boxes):
    return Record('a.jpg', text, boxes)


def make_line(text, *boxes, **extra):
    return {'image': 'a.jpg', 'text': text, 'boxes': boxes, **extra}


def test_read_pairs_accepts_any_order_and_keeps_duplicates_in_order(write_and_read_pairs):
    records = [
        make_record('none'),
        make_record('it', A),
        make_record('lost', A),
        make_record('it', B),
    ]
    pairs = write_and_read_pairs(
        records, [make_line('it', A), make_line('lost'), make_line('it ', B), make_line('none')]
    )
    assert [prediction.candidate for _, prediction in pairs] == [None, A, None, B]
    metrics = compute_metrics(pairs)
    assert (metrics['r_mix'], metrics['r_fad'], metrics['auroc']) == (75, 100, None)
    assert metrics['miou'] == pytest.approx(200 / 3)


def test_read_pairs_counts_missing_and_surplus_lines(write_and_read_pairs):
    with pytest.raises(InputError, match=r'2 missing, first .*r:2 .*1 surplus, first .*p:1 '):
        write_and_read_pairs(
            [make_record('a'), make_record('a'), make_record('b')], [make_line('c'), make_line('a')]
        )


def test_read_pairs_applies_threshold_to_score(write_and_read_pairs):
    records = [make_record('turns', A), make_record('stays', A, B), make_record('no box')]
    lines = [
        make_line('turns', score=0.4, candidate=A),
        make_line('stays', A, B, score=0.6, scores=[0.6, 0.1]),
        make_line('no box', score=0.3),
    ]
    low = write_and_read_pairs(records, lines, threshold=0.3)
    assert [prediction.boxes for _, prediction in low] == [(A,), (A, B), ()]
    assert compute_metrics(low)['r_fad'] == 0
    high = compute_metrics(write_and_read_pairs(records, lines, threshold=0.7))
    assert (high['t_acc'], high['acc']) == (0, 100)
    with pytest.raises(InputError, match='p:1: there is no "score"'):
        write_and_read_pairs([make_record('a')], [make_line('a')], threshold=0.5)


def simulate_predictions(encode_box, has_size, accuracy):
    """Return records and prediction lines. No box is inverted when it is encoded as xywh."""
    rng = random.Random(0)

    def sample_box():
        x, y = rng.uniform(20, 150), rng.uniform(20, 120)
        return x, y, 2 * x + rng.uniform(0, 200), 2 * y + rng.uniform(0, 200)

    size = (640, 480) if has_size else ()
    records = [Record('a.jpg', str(n), (sample_box(),), *size) for n in range(200)]
    boxes = (r.boxes[0] if rng.random() < accuracy else sample_box() for r in records)
    return records, [make_line(str(n), encode_box(*xyxy)) for n, xyxy in enumerate(boxes)]


@pytest.mark.parametrize('has_size', [True, False])
@pytest.mark.parametrize(
    ('encode_box', 'message'),
    [
        (lambda a, b, c, d: (a / 640, b / 480, c / 640, d / 480), 'from 0 to 1;'),
        (lambda a, b, c, d: (a / 0.64, b / 0.48, c / 0.64, d / 0.48), 'from 0 to 1000'),
        (lambda a, b, c, d: (a, b, c - a, d - b), 'x, y, width, height'),
        (lambda a, b, c, d: (a, b, 1, 1), 'x, y, width, height'),
    ],
)
def test_read_pairs_detects_box_format(write_and_read_pairs, encode_box, message, has_size):
    with pytest.raises(InputError, match=message):
        write_and_read_pairs(*simulate_predictions(encode_box, has_size, accuracy=0.6))


@pytest.mark.parametrize('has_size', [True, False])
@pytest.mark.parametrize('accuracy', [0, 0.1, 1])
def test_read_pairs_accepts_inaccurate_xyxy_boxes(write_and_read_pairs, has_size, accuracy):
    metrics = compute_metrics(
        write_and_read_pairs(*simulate_predictions(lambda *box: box, has_size, accuracy))
    )
    assert metrics['acc@0.9'] == pytest.approx(100 * accuracy, abs=5)


def test_read_pairs_warns_when_almost_no_box_hits(write_and_read_pairs, caplog):
    target, transposed = (100, 10, 200, 50), (10, 100, 50, 200)
    records = [make_record('it', target)] * 10
    write_and_read_pairs(records, [make_line('it', transposed)] * 9 + [make_line('it', target)])
    assert not caplog.records
    write_and_read_pairs(records, [make_line('it', transposed)] * 10)
    assert 'only 0 of 10 boxes hit' in caplog.text


def test_read_pairs_detects_normalized_boxes_despite_outlier(write_and_read_pairs):
    boxes = [(0.1, 0.1, 0.5, 0.2 + n / 100) for n in range(50)] + [(0.1, 0.1, 1.6, 0.5)]
    with pytest.raises(InputError, match='from 0 to 1;'):
        write_and_read_pairs(
            [make_record('it', A)] * len(boxes), [make_line('it', box) for box in boxes]
        )


@pytest.mark.parametrize('predicted_texts', [['two', 'it'], ['it']])
def test_score_files_skips_several_targets_only_on_request(tmp_path, predicted_texts):
    files = tmp_path / 'records.jsonl', tmp_path / 'predictions.jsonl'
    write_records(files[0], [Record('a.jpg', 'two', (A, A)), make_record('it', A)])
    write_jsonl(files[1], (make_line(text, A) for text in predicted_texts))
    if 'two' in predicted_texts:
        assert score_files(*files)['r_mix'] == 50
    else:
        with pytest.raises(InputError):
            score_files(*files)
    skipped = []
    assert score_files(*files, skipped.append)['acc'] == 100
    assert [item.text for item in skipped] == ['two']


def test_score_files_skips_plural_family_regardless_of_box_count(tmp_path):
    files, plural = (
        (tmp_path / 'records.jsonl', tmp_path / 'predictions.jsonl'),
        {'family': 'plural'},
    )
    plurals = [Record('a.jpg', 'every one', boxes, extra=plural) for boxes in ((), (A,))]
    write_records(files[0], [*plurals, make_record('it', A)])
    write_jsonl(files[1], [make_line('it', A)])
    skipped = []
    assert score_files(*files, skipped.append)['r_mix'] == 100
    assert skipped == plurals


@pytest.mark.parametrize(
    ('offsets', 'expected_accuracy'),
    [((0, 0, 0, 60), 100), ((0, 0, 0, 220), 0), ((50, 0, 50, 0), 0), ((0, 0, -30, 0), 100)],
)
def test_read_pairs_accepts_systematically_imprecise_boxes(
    write_and_read_pairs, offsets, expected_accuracy
):
    targets = [(500 + 37 * n, 20 + 3 * n, 620 + 37 * n, 200 + 3 * n) for n in range(8)]
    boxes = [[a + b for a, b in zip(target, offsets, strict=True)] for target in targets]
    pairs = write_and_read_pairs(
        [make_record('it', target) for target in targets], [make_line('it', box) for box in boxes]
    )
    assert compute_metrics(pairs)['acc'] == expected_accuracy


def test_read_pairs_takes_highest_scoring_box_as_candidate(write_and_read_pairs):
    lines = [make_line('it', B, A, scores=[0.1, 0.9])]
    ((_, prediction),) = write_and_read_pairs([make_record('it', A)], lines)
    assert (prediction.candidate, prediction.other_detections) == (A, ((B, 0.1),))
