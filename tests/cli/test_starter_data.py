import json
from pathlib import Path

import pytest
from PIL import Image

from irvg_mm.cli.starter import main
from irvg_mm.records import Record, read_records, write_records

BOX = (5, 20, 45, 90)


def run_starter_command(
    category='cow',
    num_texts=850,
    image_size=100,
    real_path='real.jsonl',
    held_out_image='0.png',
    annotated_images=(0, 1),
):
    for image_id in range(2):
        Image.new('RGB', (100, 100), 'red').save(f'{image_id}.png')
    coco = {
        'images': [{'id': image_id, 'file_name': f'{image_id}.png'} for image_id in range(2)],
        'categories': [{'id': 1, 'name': category}],
        'annotations': [
            {'image_id': image_id, 'category_id': 1, 'bbox': [5, 20, 40, 70]}
            for image_id in annotated_images
        ],
    }
    Path('boxes.json').write_text(json.dumps(coco))
    write_records(
        'texts.jsonl',
        [Record('missing.jpg', 'left cow', (BOX,), image_size, image_size)] * num_texts,
    )
    write_records(real_path, [Record(held_out_image, 'a cow', (BOX,))])
    main(['boxes.json', 'texts.jsonl', real_path, '--output-dir', '.'])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_starter_data_excludes_calibration_images_from_training():
    run_starter_command()
    train, calibration = (
        {Path(record.image).absolute() for record in read_records(f'{name}.jsonl')}
        for name in ('train', 'calibration')
    )
    assert calibration == {Path('0.png').absolute()}
    assert Path('1.png').absolute() in train and train.isdisjoint(calibration)


def test_starter_data_splits_described_records_by_image():
    run_starter_command()
    Path('other').mkdir()
    described = [
        Record(f'{image_id}.png', f'cow number {image_id}', (BOX,)) for image_id in range(2)
    ]
    write_records('other/described.jsonl', described * 200)
    inputs = ['boxes.json', 'texts.jsonl', 'real.jsonl', '--described', 'other/described.jsonl']
    main([*inputs, '--output-dir', '.'])
    train, calibration = (list(read_records(f'{name}.jsonl')) for name in ('train', 'calibration'))
    assert {'cow number 0', 'cow number 1'} & {record.text for record in train} == {'cow number 1'}
    assert {record.text for record in calibration} == {'a cow', 'cow number 0'}
    assert any(record.kind == 'made-up' and not record.boxes for record in train)


@pytest.mark.parametrize(
    ('options', 'expected_message'),
    [
        ({'category': 'gong'}, 'boxes.json: "gong" is not one of COCO'),
        ({'num_texts': 9}, 'texts.jsonl: found 9 records'),
        ({'image_size': None}, 'texts.jsonl:1: a source text needs'),
        ({'held_out_image': '9.png'}, 'real.jsonl: none of its images'),
        ({'annotated_images': (0,)}, 'no large object outside'),
        ({'real_path': 'train.jsonl'}, 'would overwrite an input'),
    ],
)
def test_starter_data_reports_invalid_input_in_one_line(options, expected_message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_starter_command(**options)
    [line] = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 2 and expected_message in line
    assert not Path('calibration.jsonl').exists()
