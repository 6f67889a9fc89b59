import json
from pathlib import Path

import pytest
from PIL import Image

CRATE, BARREL = [20, 30, 60, 60], [120, 40, 50, 70]


def make_annotation(category, bbox, **fields):
    return dict(category_id=category, bbox=bbox, **fields)


def write_coco(*images, files=('a.png',), size=(200, 150)):
    """Write a dataset whose `images` are (file name, *annotations), and return its argv."""
    for gray_level, name in enumerate(files, 128):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new('RGB', (200, 150), (gray_level,) * 3).save(name)
    document = dict(
        categories=[dict(id=name, name=name) for name in ('crate', 'barrel', 'sack')],
        images=[
            dict(id=n, file_name=image[0], width=size[0], height=size[1])
            for n, image in enumerate(images, 1)
        ],
        annotations=[
            annotation | {'image_id': n}
            for n, image in enumerate(images, 1)
            for annotation in image[1:]
        ],
    )
    Path('a.json').write_text(json.dumps(document))
    return 'coco', 'a.json'


def collect_boxes(records):
    return {box for record in records for box in record.boxes}


@pytest.mark.parametrize(
    ('fields', 'box'),
    [
        (dict(attributes=dict(rotation=90.0)), (90, 35, 110, 115)),
        (dict(attributes=dict(rotation='330')), (60.36, 46.34, 139.64, 103.66)),
        (dict(attributes=[dict(name='Rotation', value=-90)]), (90, 35, 110, 115)),
        (dict(rotation=270), (90, 35, 110, 115)),
        (dict(angle=30), (60.36, 46.34, 139.64, 103.66)),
        (dict(attributes=dict(rotation=0, angle='front')), (60, 65, 140, 85)),
        (dict(rotation=90, bbox=[0, 0, 80, 20]), (30, 0, 50, 50)),
    ],
)
def test_rotated_box_is_enclosed(run_convert, fields, box):
    rotated_annotation = make_annotation('crate', [60, 65, 80, 20]) | fields
    assert collect_boxes(run_convert(*write_coco(('a.png', rotated_annotation)))[0]) == {box}


@pytest.mark.parametrize('size', [(200, 150), (0, 0)])
@pytest.mark.parametrize(
    ('annotations', 'message'),
    [
        ([make_annotation('crate', CRATE, angle=1.57)], 'radians'),
        ([make_annotation('crate', CRATE, rotation='nan')], 'number of degrees'),
        ([make_annotation('crate', [*CRATE, 30])], 'five numbers'),
        ([make_annotation('crate', [0.1, 0.2, 0.3, 0.4])], '1 of 1 boxes are normalized'),
        (
            [make_annotation('crate', [400, 300, 90, 90])],
            '1 of 1 boxes exceed the image, such as "crate"',
        ),
        (
            [
                make_annotation('crate', [20, 30, 80, 90]),
                make_annotation('sack', [120, 80, 180, 130]),
            ],
            '1 of 2 boxes exceed the image, and all fit as [x1, y1, x2, y2]',
        ),
    ],
)
def test_wrong_box_format_is_rejected(run_failing_convert, annotations, message, size):
    assert message in run_failing_convert(*write_coco(('a.png', *annotations), size=size))


def test_outlier_box_is_clipped_to_image(run_convert):
    argv = write_coco(
        ('a.png', make_annotation('crate', CRATE), make_annotation('sack', [150, 40, 90, 50]))
    )
    assert collect_boxes(run_convert(*argv)[0]) == {(20, 30, 80, 90), (150, 40, 200, 90)}


@pytest.mark.parametrize(
    ('annotations', 'expected_count'),
    [
        ([make_annotation('barrel', BARREL, iscrowd=1)], '1 (box marked iscrowd)'),
        ([make_annotation('barrel', [300, 9, 9, 9])], '1 (box outside the image)'),
        ([make_annotation('barrel', [150, 9, 2, 2])], '1 (tiny box)'),
        ([make_annotation('crate', [21, 31, 59, 59])], '1 (duplicate box)'),
        (
            [make_annotation('barrel', BARREL), make_annotation('sack', BARREL)],
            '2 (box of an object with two',
        ),
    ],
)
def test_skipped_box_is_counted_once(run_convert, annotations, expected_count):
    records, stdout = run_convert(
        *write_coco(('a.png', make_annotation('crate', CRATE), *annotations))
    )
    assert collect_boxes(records) == {(20, 30, 80, 90)}
    assert {record.extra['category'] for record in records} == {'crate'}
    assert f'skipped {expected_count}' in stdout
    assert stdout.count('skipped') == 1


def test_boxless_image_is_empty_only_with_flag(run_convert):
    argv = write_coco(
        ('a.png', make_annotation('crate', CRATE)), ('b.png',), files=['a.png', 'b.png']
    )
    records, stdout = run_convert(*argv)
    assert {record.image for record in records} == {'a.png'}
    assert 'skipped 1 (image with no box' in stdout
    records, _ = run_convert(*argv, '--boxless-is-empty', output='all.jsonl')
    assert {record.boxes for record in records if record.image == 'b.png'} == {()}


@pytest.mark.parametrize('flags', [(), ('--image-root', 'images')])
@pytest.mark.parametrize(
    'name',
    [
        'images/1/é b.png',
        '../../media/upload/3/é b.png',
        '/data/local-files/?d=photos%5C%C3%A9+b.png',
        'C:\\photos\\é b.png',
        'images/e%CC%81%20b.png',
        'https://example.com/set/%C3%A9%20b.png?signature=a/b',
    ],
)
def test_image_lookup_matches_foreign_path(run_convert, name, flags):
    records, _ = run_convert(
        *write_coco((name, make_annotation('crate', CRATE)), files=['images/é b.png']), *flags
    )
    assert {record.image for record in records} == {'images/é b.png'}


def test_image_lookup_does_not_reuse_file_of_another_entry(run_convert):
    argv = write_coco(
        ('a.png', make_annotation('crate', CRATE)),
        ('missing/a.png', make_annotation('barrel', BARREL)),
    )
    records, stdout = run_convert(*argv)
    assert collect_boxes(records) == {(20, 30, 80, 90)}
    assert 'skipped 1 (image not found)' in stdout


@pytest.mark.parametrize(
    'names', [('a.png', 'a.png'), ('a.png', './a.png'), ('x/a.png', 'y/a.png')]
)
def test_duplicate_image_entries_require_same_labels(run_convert, run_failing_convert, names):
    first = (names[0], make_annotation('crate', CRATE))
    for other in ([make_annotation('barrel', CRATE)], [make_annotation('crate', BARREL)], []):
        line = run_failing_convert(*write_coco(first, (names[1], *other)))
        assert 'a.png" is listed under the ids 1 and 2, whose labels differ' in line
    records, stdout = run_convert(
        *write_coco(first, (names[1], make_annotation('crate', [21, 31, 59, 59])))
    )
    assert collect_boxes(records) == {(20, 30, 80, 90)}
    assert 'skipped 1 (duplicate image entry' in stdout


@pytest.mark.parametrize(
    'other', [make_annotation('barrel', BARREL), make_annotation('crate', BARREL)]
)
def test_conflicting_copies_keep_targets_without_false_alarms(run_convert, other):
    images = (
        ('a.png', make_annotation('crate', CRATE)),
        ('b.png', other),
        ('c.png', make_annotation('sack', CRATE)),
    )
    argv = write_coco(*images, files=['a.png', 'b.png', 'c.png'])
    records, stdout = run_convert(*argv)
    assert {record.image for record in records if not record.boxes} > {
        'c.png'
    } and 'a copy' not in stdout
    Path('b.png').write_bytes(Path('a.png').read_bytes())
    records, stdout = run_convert(*argv)
    assert {record.image for record in records if record.boxes} == {'a.png', 'b.png', 'c.png'}
    assert {record.image for record in records if not record.boxes} == {'c.png'}
    assert '2 images have a copy with different labels' in stdout
