"""Category names, and the keys `objects` and `partly_labelled` of an image's first record."""

import json
from pathlib import Path

import pytest
from PIL import Image

LEFT, RIGHT = [10, 40, 60, 70], [130, 40, 60, 70]


def write_coco(*images, extra_categories=(), **image_fields):
    """Write a dataset whose `images` are lists of (name, bbox[, iscrowd]), and return its argv."""
    for index in range(len(images)):
        Image.new('RGB', (200, 150), (0, 0, 200 + index)).save(f'{index}.png')
    annotations = [
        dict(image_id=index, category_id=name, bbox=box, iscrowd=int(any(crowd_flag)))
        for index, image in enumerate(images)
        for name, box, *crowd_flag in image
    ]
    names = {annotation['category_id'] for annotation in annotations}.union(extra_categories)
    document = dict(
        images=[dict(id=i, file_name=f'{i}.png', **image_fields) for i in range(len(images))],
        categories=[dict(id=name, name=name) for name in names],
        annotations=annotations,
    )
    Path('a.json').write_text(json.dumps(document))
    return 'coco', 'a.json'


@pytest.mark.parametrize('partial_name', ['RBC', 'red blood cell'])
def test_first_record_lists_all_boxes_by_formatted_name(run_convert, partial_name):
    instances = [
        ('RBC', LEFT),
        ('black-rook', RIGHT),
        ('ant', [90, 5, 2, 2]),
        ('bee', [0] * 2 + [9] * 2, 1),
    ]
    flags = '--names', 'RBC=red blood cell', '--partly-labelled', partial_name, '--boxless-is-empty'
    records, _ = run_convert(*write_coco(instances, []), *flags)
    first_records = [
        next(record for record in records if record.image == f'{n}.png') for n in range(2)
    ]
    assert first_records == [record for record in records if 'objects' in record.extra]
    assert first_records[0].extra['objects'] == {
        'red blood cell': [[10, 40, 70, 110]],
        'black rook': [[130, 40, 190, 110]],
        'ant': [[90, 5, 92, 7]],
    }
    assert first_records[0].extra['partly_labelled'] == ['bee', 'red blood cell']
    assert first_records[1].extra['objects'] == {}


def test_partly_labelled_flag_accumulates(run_convert):
    argv = write_coco([('ant', LEFT), ('cat', RIGHT)], extra_categories=['bee', 'dog', 'elk'])
    records, _ = run_convert(*argv, '--partly-labelled', 'cat', '--partly-labelled', 'dog,elk')
    assert records[0].extra['partly_labelled'] == ['cat', 'dog', 'elk']


def test_plural_category_name_prints_rename_hint(run_convert):
    extra_categories = ['boxes', 'Red cells', 'berries', 'bus', 'glasses', 'dog', 'dogs']
    argv = write_coco([('Platelets', LEFT)], extra_categories=extra_categories)
    hint = "--names berries=berry boxes=box platelets=platelet 'red cells=red cell' gives better"
    assert hint in run_convert(*argv)[1]
    argv = write_coco([('Platelets', LEFT)])
    assert 'look plural' not in run_convert(*argv, '--names', 'platelets=platelet')[1]


def test_expression_does_not_repeat_attribute_of_category_name(run_convert):
    names = 'black-rook', 'left_glove', 'small-vehicle'
    images = [[(name, LEFT), (name, [160, 60, 20, 20])] for name in names]
    records, _ = run_convert(
        *write_coco(*images, [('crate', LEFT), ('sack', RIGHT)]), '--per-photo', '99'
    )
    for record in records:
        words = record.text.split()
        assert len({'black', 'blue'}.intersection(words)) < 2 and '-' not in record.text
        assert sum(map(words.count, ('left', 'right'))) < 2
        assert words.count('crate') < 2
        assert sum(map(words.count, ('small', 'smallest', 'big', 'large'))) < 2
    assert any('blue crate' in record.text for record in records)


def test_tiny_or_numerous_objects_get_category_plural(run_convert):
    boxes = [[10 * n, 5, 3, 3] for n in range(15)]
    records, _ = run_convert(
        *write_coco(*([(name, box) for box in boxes] for name in ('ant', 'Bees')))
    )
    box_counts = {record.text: len(record.boxes) for record in records if record.boxes}
    assert box_counts == {'every ant': 15, 'all the bees': 15}


def test_partly_labelled_is_true_for_long_list(run_convert):
    for count, expected in [(2, ['x0', 'x1']), (60, True)]:
        extra_categories = [f'x{n}' for n in range(count)]
        records, _ = run_convert(
            *write_coco([('ant', LEFT)], extra_categories=extra_categories, neg_category_ids=[])
        )
        assert records[0].extra['partly_labelled'] == expected


@pytest.mark.parametrize(
    ('names', 'message'),
    [('ant', 'expected OLD=NEW'), ('bee=x', 'no category "bee"'), ('ant=a ant=b', 'two names')],
)
def test_names_flag_rejects_invalid_pair(run_failing_convert, names, message):
    assert message in run_failing_convert(*write_coco([('ant', LEFT)]), '--names', *names.split())
