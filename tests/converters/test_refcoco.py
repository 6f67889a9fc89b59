import json
import pickle
from pathlib import Path

import pytest

from irvg_mm.records import Record

IMAGE = 'COCO_train2014_000000000007.jpg'
BOX_XYWH, BOX, OTHER_BOX = [0.1, 2, 0.2, 30], (0.1, 2, 0.3, 32), (5, 5, 9, 9)
INSTANCES = {
    'images': [{'id': 7, 'file_name': IMAGE, 'width': 64, 'height': 48}],
    'annotations': [
        {'id': 1, 'image_id': 7, 'bbox': BOX_XYWH},
        {'id': '7_2', 'image_id': 7, 'bbox': [5, 5, 4, 4]},
        {'id': 3, 'image_id': 7, 'bbox': [0, 0, 9, 9], 'iscrowd': 1},
    ],
}


def make_ref(split, ann_id, *texts):
    sentences = [{'sent': text, 'raw': text.upper()} for text in texts]
    return dict(split=split, image_id=7, ann_id=ann_id, file_name='x_1.jpg', sentences=sentences)


def write_annotations(name, data):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(json.dumps(data).encode() if path.suffix == '.json' else pickle.dumps(data, 2))
    return name


def get_labels(records):
    return [(record.text, record.boxes) for record in records]


@pytest.fixture
def refs_path(run_convert):
    write_annotations('refcoco/instances.json', INSTANCES)
    entries = [
        make_ref('val', 1, 'jug', 'jug', ''),
        make_ref('testA', '7_2', 'a'),
        make_ref('testB', 3, 'b'),
    ]
    return write_annotations('refcoco/refs(unc).p', entries)


def test_refer_keeps_duplicates_and_prints_summary(run_convert, refs_path):
    records, stdout = run_convert('refer', refs_path, '--split', 'val')
    assert records == [Record(IMAGE, 'jug', (BOX,), 64, 48)] * 2
    assert stdout.splitlines() == [
        'wrote 2 records on 1 images to out.jsonl',
        f'skipped 1 (empty text), such as "{IMAGE}"',
        'published size of refcoco val: 10,834; this file has 10,832 fewer',
    ]


def test_refer_selects_split(run_convert, run_failing_convert, refs_path):
    assert get_labels(run_convert('refer', 'refcoco', output='testA.jsonl')[0]) == [
        ('a', (OTHER_BOX,))
    ]
    for split, count in [('TESTB', 1), ('test', 2), ('all', 4)]:
        assert len(run_convert('refer', refs_path, '--split', split)[0]) == count
    assert '--split accepts testA, testB, val' in run_failing_convert('refer', refs_path)
    assert 'no split "dev"' in run_failing_convert('refer', refs_path, '--split', 'dev')


def test_refer_validates_instances_file(run_failing_convert, refs_path):
    argv = ['refer', refs_path, '--split', 'val']
    assert 'overwrite an input' in run_failing_convert(*argv, output='refcoco/instances.json')
    write_annotations('other.json', INSTANCES | {'annotations': []})
    assert 'entry 1: ann_id 1 is not in other.json' in run_failing_convert(
        *argv, '--instances', 'other.json'
    )


def test_grefs_keeps_absent_and_multi_target_records(run_convert):
    write_annotations('instances.json', INSTANCES)
    targets = {'none': [-1], 'bare': 1, 'two': [1, '7_2', 3], 'crowd': [3]}
    source = write_annotations(
        'grefs(unc).json', [make_ref('val', ids, text) for text, ids in targets.items()]
    )
    records, stdout = run_convert('grefs', source)
    assert get_labels(records) == [('none', ()), ('bare', (BOX,)), ('two', (BOX, OTHER_BOX))]
    assert '1 with several targets' in stdout and 'skipped 1 (only a crowd' in stdout


def test_transvg_box_format_depends_on_dataset(run_convert, run_failing_convert):
    rows = [('a.jpg', '1.pth', box, 'jug', []) for box in ([1, 2, 30, 40], [0, 0, 0, 9])]
    records, stdout = run_convert('transvg', write_annotations('gref_umd_val.pth', rows))
    assert get_labels(records) == [('jug', ((1, 2, 31, 42),))]
    assert 'skipped 1 (box without area), such as "jug" on "a.jpg"' in stdout
    records, _ = run_convert('transvg', 'gref_umd_val.pth', '--dataset', 'referit')
    assert get_labels(records) == [('jug', ((1, 2, 30, 40),))]
    assert '--dataset' in run_failing_convert('transvg', write_annotations('custom.pth', rows))
    assert 'entry 1: expected a row of flickr' in run_failing_convert(
        'transvg', write_annotations('flickr_val.pth', rows)
    )


def test_minigpt_converts_and_validates_entries(run_convert, run_failing_convert):
    entry = dict(img_id=f'{IMAGE[:-4]}_4', sents='jug', bbox=BOX_XYWH, width=64, height=48)
    records, _ = run_convert('minigpt', write_annotations('a.json', [entry]))
    assert records == [Record(IMAGE, 'jug', (BOX,), 64, 48)]
    assert 'entry 2: "img_id" is missing' in run_failing_convert(
        'minigpt', write_annotations('a.json', [entry, {}])
    )
    for box in (['1', 2, 3, 4], [float('inf'), 2, 3, 4], None):
        assert 'four finite numbers' in run_failing_convert(
            'minigpt', write_annotations('a.json', [entry | {'bbox': box}])
        )
    assert 'nothing was converted' in run_failing_convert(
        'minigpt', write_annotations('a.json', [entry | {'sents': ' '}])
    )


def test_mdetr_skips_phrase_grounding_captions(run_convert):
    texts = ['jug', 'none', 'jug and mug']
    images = [dict(id=i, file_name=IMAGE, caption=text) for i, text in enumerate(texts)]
    annotations = [
        dict(id=0, image_id=0, bbox=BOX_XYWH, category_id=4),
        dict(id=1, image_id=1, bbox=[0, 0, 0, 0], category_id=-1),
        dict(id=2, image_id=2, bbox=BOX_XYWH, tokens_positive=[[0, 3]]),
        dict(id=3, image_id=2, bbox=BOX_XYWH, tokens_positive=[[8, 11]]),
    ]
    records, stdout = run_convert(
        'mdetr', write_annotations('a.json', dict(images=images, annotations=annotations))
    )
    assert get_labels(records) == [('jug', (BOX,)), ('none', ())]
    assert 'skipped 1 (caption whose boxes belong to its phrases)' in stdout


@pytest.mark.parametrize(
    ('name', 'count'),
    [('unc_testA', 5657), ('referit_val', 5842), ('flickr_val', 14433), ('gref_umd_val', 4896)],
)
def test_transvg_real_splits_have_published_size(run_convert, real_data_root, name, count):
    records, stdout = run_convert('transvg', next(real_data_root.glob(f'splits/*/{name}.pth')))
    assert len(records) == count
    assert stdout.endswith(f'{count:,}; same\n')


def test_transvg_and_minigpt_agree_on_real_refcocog(run_convert, real_data_root):
    transvg_records, _ = run_convert('transvg', real_data_root / 'splits/gref_umd/gref_umd_val.pth')
    minigpt_records, _ = run_convert('minigpt', real_data_root / 'splits/minigpt/refcocog_val.json')
    first, second = (
        sorted((record.image, record.text, record.boxes) for record in records)
        for records in (transvg_records, minigpt_records)
    )
    assert first == second


def test_mdetr_rejects_annotation_of_unlisted_image(run_failing_convert, tmp_path):
    images = [dict(id=1, file_name='a.jpg', caption='the dog')]
    annotations = [dict(id=1, image_id='1', bbox=[1, 2, 30, 40])]
    (tmp_path / 'a.json').write_text(json.dumps(dict(images=images, annotations=annotations)))
    assert 'no image has the image_id "1"' in run_failing_convert('mdetr', 'a.json')
