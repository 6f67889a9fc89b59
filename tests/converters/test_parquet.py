import io
import sys
from pathlib import Path

import pytest
from PIL import Image

from irvg_mm.records import photo_path

COCO_STEM = 'COCO_train2014_000000000007'


@pytest.fixture
def row():
    buffer = io.BytesIO()
    Image.new('RGB', (64, 48)).save(buffer, 'JPEG')
    image = {'bytes': buffer.getvalue(), 'path': '../outside.jpg'}
    return dict(
        image=image, answer=['jug', 'teal'], bbox=[1, 2, 3, 4], file_name=f'{COCO_STEM}_3.jpg'
    )


def write_parquet(name, rows):
    parquet = pytest.importorskip('pyarrow.parquet')
    parquet.write_table(sys.modules['pyarrow'].Table.from_pylist(rows), name)
    return name


def test_parquet_extracts_each_image_once_by_content_hash(run_convert, row):
    corrupt_row = row | {'image': {'bytes': b'not an image', 'path': 'a.jpg'}}
    records, stdout = run_convert(
        'parquet', write_parquet('a.parquet', [row, row, corrupt_row]), output='d/v.jsonl'
    )
    assert [(record.text, record.boxes) for record in records] == [
        (t, ((1, 2, 4, 6),)) for t in row['answer']
    ] * 2
    assert list(Path().rglob('*.jpg')) == [photo_path(records[0])]
    assert photo_path(records[0]).parent == Path('d/v_photos')
    assert photo_path(records[0]).read_bytes() == row['image']['bytes']
    assert 'skipped 2 (no readable image)' in stdout


def test_parquet_selects_split_shards_with_coco_names(run_convert, row):
    for name in ('val-00000-of-00002', 'val-00001-of-00002', 'testA-00000-of-00001'):
        write_parquet(f'{name}.parquet', [row])
    records, _ = run_convert('parquet', '.', '--split', 'val', '--coco-names')
    assert [record.image for record in records] == [f'{COCO_STEM}.jpg'] * 4
    assert not Path('out_photos').exists()


def test_parquet_failure_removes_extracted_images(run_failing_convert, row):
    assert 'entry 2' in run_failing_convert(
        'parquet', write_parquet('a.parquet', [row, row | {'bbox': [1]}])
    )
    assert 'no column "image"' in run_failing_convert(
        'parquet', write_parquet('a.parquet', [{'bbox': 1}])
    )


def test_parquet_reports_missing_pyarrow(run_failing_convert, monkeypatch):
    monkeypatch.setitem(sys.modules, 'pyarrow', None)
    Path('a.parquet').touch()
    assert 'pip install ".[parquet]"' in run_failing_convert('parquet', 'a.parquet')


def test_parquet_reads_jxu124_xyxy_boxes_and_split_column(run_convert):
    sentences = [dict(raw='The jug.', sent='the jug'), dict(raw='Teal', sent='teal')]
    row = dict(image_path=f'coco/train2014/{COCO_STEM}.jpg', sentences=sentences, bbox=[1, 2, 3, 4])
    for shard, split, count in [
        ('test', 'testA', 1),
        ('testB', 'testB', 2),
        ('validation', 'val', 3),
    ]:
        write_parquet(f'{shard}-00000-of-00001-4fe3.parquet', [row | {'split': split}] * count)
    records, _ = run_convert('parquet', '.', output='testA.jsonl')
    assert [(record.image, record.text, record.boxes) for record in records] == [
        (f'{COCO_STEM}.jpg', text, ((1, 2, 3, 4),)) for text in ('the jug', 'teal')
    ]
    assert len(run_convert('parquet', '.', '--split', 'val')[0]) == 6
