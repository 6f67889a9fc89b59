from collections import Counter

import pytest

from irvg_mm.errors import InputError
from irvg_mm.records import Record, read_records, write_records
from irvg_mm.robust.builder import Benchmark, RobustSetOptions, build_robust_set, sample_balanced

SUBSAMPLED = Benchmark('Small_F', 'the test split', 60, 40, 12)
TEXT = 'a man with glasses in a red coat standing beside a horse'


@pytest.fixture
def run_builder(tmp_path):
    def run_builder(size=60, benchmark=SUBSAMPLED, **options):
        source, output = tmp_path / 'r.jsonl', tmp_path / 'o.jsonl'
        write_records(source, [Record(f'{n}.jpg', TEXT, ((0, 0, 5, 5),)) for n in range(size)])
        summary = build_robust_set(
            RobustSetOptions(records=source, output=output, benchmark=benchmark, **options)
        )
        return list(read_records(output)), ' '.join(summary)

    return run_builder


def test_benchmark_has_requested_proportions_and_caveat(run_builder):
    records, summary = run_builder()
    assert [bool(record.boxes) for record in records] == [True] * 40 + [False] * 12
    assert len({record.image for record in records}) == 40
    assert 'are generated' in summary and 'edited by hand' in summary
    assert 'not comparable' in summary
    assert run_builder()[0] == records != run_builder(seed=1)[0]


def test_benchmark_review_allows_rejecting_a_third(run_builder, tmp_path):
    review_path = tmp_path / 's.csv'
    generated, _ = run_builder(export_review=review_path)
    header, *rows = review_path.read_text().splitlines()
    assert len(rows) == 18
    rejected_rows = [row + 'x' for row in rows[:6]]  # the last column is "reject"
    review_path.write_text('\n'.join([header, *rejected_rows, *rows[6:]]))
    records, summary = run_builder(reviewed=review_path)
    assert records[:40] == generated[:40] and 'then reviewed' in summary
    assert [record.image for record in records[40:]] == [row.split(',')[0] for row in rows[6:]]
    review_path.write_text('\n'.join([header, *rows[7:]]))
    with pytest.raises(InputError, match=r'found 11 distinct false alarms.*needs 12'):
        run_builder(reviewed=review_path)


@pytest.mark.parametrize(
    ('size', 'benchmark'), [(39, SUBSAMPLED), (41, Benchmark('', '', 40, 40, 1))]
)
def test_benchmark_rejects_input_of_wrong_size(run_builder, size, benchmark):
    with pytest.raises(InputError, match=f'found {size} records, but .* takes 40'):
        run_builder(size, benchmark)


def test_sample_balanced_equalizes_kinds_until_exhausted():
    kinds = ['noun'] * 20 + ['attribute'] * 20 + ['spatial'] * 2
    false_alarms = [Record(f'{n}.jpg', 't', (), kind=kind, line=n) for n, kind in enumerate(kinds)]
    sampled = sample_balanced(false_alarms * 2, 12, 0)
    assert Counter(record.kind for record in sampled) == {'noun': 5, 'attribute': 5, 'spatial': 2}
    assert len(sample_balanced(false_alarms * 2, 99, 0)) == 42
