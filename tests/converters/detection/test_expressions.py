import json
from pathlib import Path

import pytest
from PIL import Image

from irvg_mm.cli.main import main


@pytest.fixture(autouse=True)
def coco_dataset(working_directory):
    Path('in/images').mkdir(parents=True)
    Path('out').mkdir()
    for index in range(3):
        image = Image.new('RGB', (100, 80), 'white')
        image.paste('red', (5, 20, 30, 60))
        image.putpixel((index, 0), (0, 0, 0))  # Identical files would conflict.
        image.save(f'in/images/{index}.png')
    write_coco()


def write_coco(**image_fields):
    images = [
        dict(id=n, file_name=f'{n}.png', width=100, height=80) | image_fields for n in range(3)
    ]
    boxes = [dict(image_id=n, category_id=n, bbox=[5, 20, 25, 40]) for n in range(2)]
    categories = [dict(id=0, name='Gate_Valve'), dict(id=1, name='pump')]
    document = dict(images=images, annotations=boxes, categories=categories)
    Path('in/a.json').write_text(json.dumps(document))


def run_convert_coco(*flags):
    return main(['convert', 'coco', 'in/a.json', '--output', 'out/a.jsonl', *flags])


def convert_records(*flags):
    assert run_convert_coco(*flags) == 0
    return [json.loads(line) for line in Path('out/a.jsonl').read_text().splitlines()]


def test_describe_generates_positives_and_false_alarms(capsys):
    records = convert_records('--boxless-is-empty')
    targets = [record for record in records if record['boxes']]
    assert len(records) == 2 * len(targets)
    assert {record['family'] for record in targets} == {'name', 'position', 'colour'}
    assert {record['category'] for record in targets} == {'gate valve', 'pump'}
    assert all(record['boxes'] == [[5, 20, 30, 60]] for record in targets)
    assert all(
        record['kind'] and record['source_text'] for record in records if not record['boxes']
    )
    assert {record['image'] for record in records} == {f'../in/images/{n}.png' for n in range(3)}
    assert 'assumed to be fully labeled' in capsys.readouterr().out


def test_describe_respects_seed_and_per_photo():
    assert convert_records() == convert_records() != convert_records('--seed', '1')
    families = [
        record['family'] for record in convert_records('--per-photo', '3') if record['boxes']
    ]
    assert sorted(family for family in families if family != 'plural') == sorted(
        ['name', 'position', 'colour'] * 2
    )


def test_describe_omits_colors_without_image_files(capsys):
    Path('in/images').rename('elsewhere')
    assert 'colour' not in {record['family'] for record in convert_records()}
    assert 'no expression names a color' in capsys.readouterr().out
    assert convert_records('--image-root', 'elsewhere')[0]['image'] == '../elsewhere/0.png'


def test_describe_counts_missing_image(capsys):
    Path('in/images/1.png').unlink()
    assert not any('1.png' in record['image'] for record in convert_records())
    assert 'skipped 1 (image not found)' in capsys.readouterr().out


def test_describe_excludes_partially_labeled_category():
    assert {
        record['category'] for record in convert_records('--partly-labelled', 'Gate_Valve')
    } == {'pump'}


def test_describe_respects_lvis_category_lists():
    write_coco(neg_category_ids=[])
    assert 'noun' not in {record.get('kind') for record in convert_records()}
    write_coco(not_exhaustive_category_ids=[0, 99])
    assert {record['category'] for record in convert_records()} == {'pump'}


@pytest.mark.parametrize(
    ('image_fields', 'flags', 'message'),
    [
        (dict(width=80, height=100), '', '0.png: the upright image is 100x80'),
        (dict(neg_category_ids=3), '', 'must be a list'),
        ({}, '--partly-labelled pomp', 'has no category "pomp"'),
        ({}, '--partly-labelled all', 'no box can be described'),
        ({}, '--image-root out', 'none of the images'),
        ({}, '--per-photo 0', 'at least 1'),
    ],
)
def test_describe_rejects_invalid_input(image_fields, flags, message, capsys):
    write_coco(**image_fields)
    assert run_convert_coco(*flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path('out/a.jsonl').exists()


def test_describe_adds_plurals_to_singular_limit():
    document = json.loads(Path('in/a.json').read_text())
    document['annotations'] += [
        dict(image_id=0, category_id=0, bbox=[60, 20, 25, 40]),
        dict(image_id=2, category_id=0, bbox=[60, 20, 25, 40]),
    ]
    Path('in/a.json').write_text(json.dumps(document))
    records = [
        record
        for record in convert_records('--per-photo', '3')
        if record['boxes'] or record['family'] == 'plural'
    ]
    [positive] = (record for record in records if len(record['boxes']) > 1)
    [false_alarm] = (
        record
        for record in records
        if record['text'] == positive['text'] and record is not positive
    )
    assert positive['boxes'] == [[5, 20, 30, 60], [60, 20, 85, 60]]
    assert (false_alarm['text'], false_alarm['boxes']) == (positive['text'], [])
    assert positive['family'] == false_alarm['family'] == 'plural'
    assert (
        sum(record['image'] == positive['image'] and bool(record['boxes']) for record in records)
        == 4
    )


def test_describe_gives_box_to_plural_of_one_object():
    plurals = [
        record
        for n in range(16)
        for record in convert_records('--seed', str(n))
        if record['family'] == 'plural'
    ]
    assert {record['text'].split()[0] for record in plurals} == {'every', 'each'}
    for record in plurals:
        is_present = record['image'].endswith('0.png') == (record['category'] == 'gate valve')
        if is_present and 'right' not in record['text']:
            assert record['boxes'] == [[5, 20, 30, 60]]
