from pathlib import Path

import pytest

from irvg_mm.errors import InputError
from irvg_mm.records import Record, photo_path, read_records, write_records
from irvg_mm.records.split import split_file


def write_input_records(path, image_count, **extra_factories):
    records = [
        Record(
            f'{image_index}.jpg',
            f'object {text_index}',
            (),
            extra={key: get_value(image_index) for key, get_value in extra_factories.items()},
        )
        for text_index in range(2)
        for image_index in range(image_count)
    ]
    write_records(path, records)
    return path


def run_split(source, **options):
    splits = split_file(source, source.parent / 'out', **options)
    return [list(read_records(split.path)) for split in splits]


def test_split_file_matches_split_fractions_without_sharing_images(tmp_path):
    source = write_input_records(tmp_path / 'all.jsonl', 50)
    splits = run_split(source, fractions=(60, 30, 10))
    assert [len(split) for split in splits] == [60, 30, 10]
    assert [len({record.image for record in split}) for split in splits] == [30, 15, 5]
    assert {record.image for split in splits for record in split} == {f'{n}.jpg' for n in range(50)}
    assert splits == run_split(source, fractions=(0.6, 0.3, 0.1))
    assert splits != run_split(source, fractions=(0.6, 0.3, 0.1), seed=1)


@pytest.mark.parametrize('seed', range(5))
def test_split_file_keeps_groups_together_and_splits_non_empty(tmp_path, seed):
    source = write_input_records(tmp_path / 'all.jsonl', 40, Video=lambda n: min(n, 2))
    # `group_key` is case-insensitive.
    splits = run_split(source, group_key='video', seed=seed)
    assert sorted([*{r.extra['Video'] for r in split}] for split in splits) == [[0], [1], [2]]


def test_split_file_merges_groups_that_share_an_image(tmp_path):
    pairs = [('a', '1'), ('a', '2'), ('b', '2'), ('c', '3')]
    records = [Record(image, 't', (), extra={'video': video}) for image, video in pairs]
    write_records(tmp_path / 'r', records)
    with pytest.raises(InputError, match=r'at least 3 disjoint "video" groups, got 2'):
        run_split(tmp_path / 'r', group_key='video')


def test_split_file_rebases_image_paths_through_symlink(records_path):
    directory = records_path.parent
    (directory / 'far/away').mkdir(parents=True)
    (directory / 'out').symlink_to(directory / 'far/away')
    records = [record for split in run_split(records_path) for record in split]
    assert len(records) == 12
    assert all(photo_path(r).is_file() and not Path(r.image).is_absolute() for r in records)


@pytest.mark.parametrize(
    ('options', 'expected_message'),
    [
        ({'fractions': (0.9, 0.1, 0)}, 'three positive'),
        ({'fractions': (0.8, 0.2, 0.2)}, 'sum to'),
        ({'fractions': (float('nan'), 0.2, 0.2)}, 'sum to'),
        ({'group_key': 'video'}, 'all.jsonl:1: the group key "video" is missing'),
    ],
)
def test_split_file_writes_nothing_for_invalid_options(tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_split(write_input_records(tmp_path / 'all.jsonl', 9), **options)
    assert not (tmp_path / 'out').exists()


def test_split_file_writes_all_splits_or_none(tmp_path):
    (tmp_path / 'out/test.jsonl').mkdir(parents=True)
    (tmp_path / 'out/train.jsonl').write_text('old')
    with pytest.raises(InputError, match='path is a directory'):
        run_split(write_input_records(tmp_path / 'all.jsonl', 9))
    assert (tmp_path / 'out/train.jsonl').read_text() == 'old'
    assert len(list((tmp_path / 'out').iterdir())) == 2


@pytest.mark.parametrize('seed', range(10))
def test_split_file_matches_split_fractions_with_uneven_groups(tmp_path, seed):
    sizes = [2] * 20 + [20] * 8
    records = [Record(f'{n}.jpg', 't', ()) for n, size in enumerate(sizes) for _ in range(size)]
    write_records(tmp_path / 'r', records)
    _, calibration, test = run_split(tmp_path / 'r', seed=seed)
    assert [len(calibration), len(test)] == pytest.approx([20, 20], abs=3)


def test_split_file_treats_coco_aliases_as_one_image(tmp_path):
    names = [f'{prefix}{n:012}.jpg' for prefix in ('', 'COCO_train2014_') for n in range(3)]
    write_records(tmp_path / 'r', [Record(name, 't', ()) for name in names])
    splits = split_file(tmp_path / 'r', tmp_path / 'out')
    assert [(split.record_count, split.image_count) for split in splits] == [(2, 1)] * 3
