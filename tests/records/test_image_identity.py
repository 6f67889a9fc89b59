import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from irvg_mm.datasets.grounding import build_image_matcher
from irvg_mm.records import Record, read_records, write_records
from irvg_mm.records.image_identity import find_shared_images
from irvg_mm.records.split import split_file
from irvg_mm.records.validation import validate_files

NOISE = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_records(*names):
    return [Record(name, 'a gong', ((1, 2, 30, 40),)) for name in names]


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'bmp'])
def test_find_shared_images_ignores_metadata_but_not_pixels(suffix):
    exif = Image.Exif()
    exif[0x010E] = 'a description'
    Image.fromarray(NOISE).save(f'a.{suffix}')
    Image.fromarray(NOISE).save(f'tagged.{suffix}', exif=exif, comment='hello')
    changed = NOISE.copy()
    changed[200:208, 200:208] = 0
    Image.fromarray(changed).save(f'changed.{suffix}')
    candidates = make_records(f'changed.{suffix}', f'tagged.{suffix}', f'tagged.{suffix}')
    assert find_shared_images(make_records(f'a.{suffix}'), candidates) == candidates[1:2]


def test_find_shared_images_ignores_data_after_jpeg_end():
    Image.fromarray(NOISE).save('a.jpg')
    Path('b.jpg').write_bytes(Path('a.jpg').read_bytes() + b'a short video')
    assert find_shared_images(make_records('a.jpg'), make_records('b.jpg')) == make_records('b.jpg')


def test_find_shared_images_never_matches_empty_or_missing_files():
    Path('a.jpg').touch()
    Path('b.jpg').touch()
    assert find_shared_images(
        make_records('a.jpg', 'c.jpg'), make_records('b.jpg', 'c.jpg', 'd.jpg')
    ) == make_records('c.jpg')


def test_duplicate_files_are_detected_by_split_validation_and_filter():
    for name in ('red', 'green', 'blue'):
        Image.new('RGB', (64, 48), name).save(f'{name}.png')
    shutil.copy('red.png', 'copy.png')
    write_records('all.jsonl', make_records('red.png', 'green.png', 'blue.png', 'copy.png'))
    splits = [{r.image for r in read_records(p.path)} for p in split_file('all.jsonl', '.')]
    assert {'red.png', 'copy.png'} in splits

    write_records('a.jsonl', make_records('red.png'))
    write_records('b.jsonl', make_records('copy.png', 'blue.png'))
    (problem,) = validate_files(['a.jsonl', 'b.jsonl']).get_errors()
    assert (
        problem.message == 'b.jsonl:1: copy.png is also in a.jsonl:1, as red.png: '
        'a copy, a variant or a frame of the same video'
    )
    is_shared = build_image_matcher([Path('a.jsonl')], None)
    assert list(map(is_shared, read_records('b.jsonl'))) == [True, False]
