import numpy as np
import pytest
from PIL import Image, ImageDraw

from irvg_mm.generation.shape_scenes import render_scene
from irvg_mm.records import Record, read_records, write_records
from irvg_mm.records.grouping import group_by_image
from irvg_mm.records.near_duplicates import _find_similar_hashes
from irvg_mm.records.record_table import RecordTable
from irvg_mm.records.split import split_file
from irvg_mm.records.validation import ProblemType, validate_files


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((320, 240), Image.Resampling.BICUBIC)


def group_images(images):
    for index, image in enumerate(images):
        image.save(f'{index}.png')
    return group_by_image(RecordTable(Record(f'{i}.png', 'it', ()) for i in range(len(images))))


@pytest.mark.parametrize('size', [(320, 240), (160, 120), (1100, 825), (256, 256)])
def test_group_by_image_joins_resized_and_reencoded_copies(size):
    make_image(0).save('a.png')
    make_image(1).save('b.png')
    make_image(0).resize(size).save('c.jpg', quality=60)
    table = RecordTable(Record(name, 'it', ()) for name in ('a.png', 'b.png', 'c.jpg'))
    assert group_by_image(table) == [[0, 2], [1]]


def test_group_by_image_separates_generated_scenes():
    scenes = [Image.fromarray(render_scene(f'train/{n:06d}.png')) for n in range(100)]
    assert len(group_images(scenes)) == 100


def test_group_by_image_separates_blank_images():
    assert len(group_images([Image.new('L', (40, 30), level) for level in range(20)])) == 20


def test_group_by_image_separates_images_that_differ_in_one_small_object():
    images = [make_image(0) for _ in range(4)]
    objects = [(20, 'red'), (20, 'blue'), (60, 'red')]
    for image, (x, color) in zip(images[1:], objects, strict=True):
        ImageDraw.Draw(image).rectangle((x, 20, x + 20, 40), color)
    assert len(group_images(images)) == 4


def test_group_by_image_joins_grayscale_copy():
    images = [make_image(0), make_image(1).convert('L'), make_image(0).convert('L')]
    assert group_images(images) == [[0, 2], [1]]


def test_group_by_image_joins_original_with_roboflow_variants():
    names = 'a.jpg', 'a_jpg.rf.01.jpg', 'a_jpg.rf.02_jpg.rf.03.jpg', 'x/b.jpg', 'y/b.jpg'
    table = RecordTable(Record(name, 'it', ()) for name in names)
    assert group_by_image(table) == [[0, 1, 2], [3], [4]]


def test_group_by_image_joins_roboflow_variants_and_frames_transitively():
    records = [
        Record('train/a_jpg.rf.01.jpg', 'it', ()),
        Record('b_jpg.rf.02.jpg', 'it', (), extra={'video': ''}),
        Record('valid/a_jpg.rf.03.jpg', 'it', (), extra={'video': 'yard'}),
        Record('frame_1.png', 'it', (), extra={'Video': 'yard'}),
        Record('frame_2.png', 'it', (), extra={'video': ''}),
        *(Record('hall.mp4', 'it', (), extra={'frame': frame}) for frame in (0, 25)),
    ]
    assert group_by_image(RecordTable(records)) == [[0, 2, 3], [1], [4], [5, 6]]


def test_find_similar_hashes_returns_linear_number_of_pairs_for_equal_hashes():
    assert 1999 <= len(_find_similar_hashes(np.ones((2000, 32), np.uint8))) <= 4 * 2000


def test_check_and_split_use_the_same_groups(tmp_path):
    (tmp_path / 'images').mkdir()
    for n in range(6):
        make_image(n).save(f'images/{n}.png')
        make_image(n).resize((200, 150)).save(f'images/{n}.jpg')
    records = [Record(f'{n}.{suffix}', 'it', ()) for suffix in ('png', 'jpg') for n in range(6)]
    write_records('png', records[:6])
    write_records('jpg', records[6:])
    assert len(validate_files(['png', 'jpg'], 'images').problems[ProblemType.SHARED_IMAGE]) == 6
    write_records('all', records)
    paths = [split.path for split in split_file('all', 'out', image_root='images')]
    assert not validate_files(paths, 'images').problems
    assert len({record.image.partition('.')[0] for record in read_records(paths[2])}) == 1
