import json
from collections import Counter

import pytest
import torch
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

from irvg_mm.datasets import GroundingDataset, SampleKey, ShapesDataset
from irvg_mm.errors import InputError

BOX = [1, 1, 9, 9]
PACK = [dict(type='PackGroundingInputs')]
AUGMENTATIONS = [
    dict(type='TextAwareCrop'),
    dict(type='ResizeLongSide', size=[64, 96]),
    dict(type='TextAwareFlip'),
    dict(type='ColourJitter'),
    dict(type='mmdet.YOLOXHSVRandomAug'),
    dict(type='MaskReferences'),
    *PACK,
]


@pytest.fixture(autouse=True)
def mmdet_scope():
    init_default_scope('mmdet')


def write_records(path, *lines):
    """Write each (image, text, boxes) tuple of `lines` as a record, and return `path`."""
    path.write_text(
        ''.join(
            json.dumps(dict(image=image, text=text, boxes=boxes)) + '\n'
            for image, text, boxes in lines
        )
    )
    return path


def load_epoch(dataset, seed=0, epoch=0):
    items = (dataset[SampleKey(seed, epoch, item)] for item in range(len(dataset)))
    return sorted(
        (expression for item in items for expression in item['data_samples'].expressions),
        key=lambda expression: expression.index,
    )


@pytest.mark.parametrize(('texts_per_photo', 'item_count'), [(1, 24), (4, 8), (6, 4), (50, 4)])
def test_robust_epoch_contains_each_target_and_one_swap(records_path, texts_per_photo, item_count):
    dataset = GroundingDataset(
        ann_file=records_path,
        pipeline=AUGMENTATIONS,
        false_alarms='swap',
        texts_per_photo=texts_per_photo,
    )
    expressions = load_epoch(dataset, epoch=3)
    assert len(dataset) == item_count
    assert [expression.index for expression in expressions] == list(range(24))
    for target, swapped in zip(expressions[:12], expressions[12:], strict=True):
        assert target.boxes and not swapped.boxes and not swapped.masked_texts
        assert (swapped.record.image, swapped.record.kind) == (target.record.image, 'swap')
        assert swapped.text.split()[1] != target.text.split()[1]  # each image has a unique color


def test_negatives_depend_on_epoch_and_seed_except_in_test_mode(records_path):
    def list_negatives(test_mode, **key_fields):
        dataset = GroundingDataset(
            ann_file=records_path, pipeline=PACK, false_alarms='swap', test_mode=test_mode
        )
        return [expression.text for expression in load_epoch(dataset, **key_fields)[12:]]

    assert list_negatives(False) == list_negatives(False)
    assert list_negatives(False, epoch=1) != list_negatives(False) != list_negatives(False, seed=1)
    assert list_negatives(True) == list_negatives(True, seed=1, epoch=1)


def test_samples_do_not_depend_on_worker_count(records_path):
    def load_two_epochs(num_workers):
        dataset = dict(
            type='GroundingDataset',
            ann_file=records_path,
            pipeline=AUGMENTATIONS,
            false_alarms='swap',
        )
        options = dict(batch_size=5, num_workers=num_workers, persistent_workers=num_workers > 0)
        loader = Runner.build_dataloader(
            dict(options, dataset=dataset, sampler=dict(type='EpochSampler')), seed=7
        )
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            yield [pair for batch in loader for pair in zip(*batch.values(), strict=True)]

    negatives = []
    for serial, parallel in zip(load_two_epochs(0), load_two_epochs(2), strict=True):
        assert [sample.expressions for _, sample in serial] == [
            sample.expressions for _, sample in parallel
        ]
        for (expected_image, _), (actual_image, _) in zip(serial, parallel, strict=True):
            assert torch.equal(actual_image, expected_image)
        negatives.append(
            {
                expression.index: expression.record.text
                for _, sample in parallel
                for expression in sample.expressions
            }
        )
    assert negatives[0] != negatives[1]


def test_crop_size_does_not_leak_label(records_path):
    records_path.write_text(
        ''.join(
            json.dumps(json.loads(line) | {'boxes': [[5, 5, 110, 90]] if index % 3 else []}) + '\n'
            for index, line in enumerate(records_path.read_text().splitlines())
        )
    )
    pipeline = [dict(type='TextAwareCrop', prob=1, min_fraction=0.1), *PACK]
    dataset = GroundingDataset(ann_file=records_path, pipeline=pipeline, false_alarms='swap')
    total_areas, sample_counts = Counter(), Counter()
    for epoch in range(20):
        for index in range(len(dataset)):
            item = dataset[SampleKey(0, epoch, index)]
            (expression,) = item['data_samples'].expressions
            label = expression.record.kind or bool(expression.boxes)
            total_areas[label] += item['inputs'].numel()
            sample_counts[label] += 1
    for label in ('swap', False):
        assert total_areas[label] / sample_counts[label] == pytest.approx(
            total_areas[True] / sample_counts[True], rel=0.05
        )


def test_swap_excludes_expressions_of_same_image(records_path):
    lines = [('0.png', 'the dog'), ('1.png', 'A dog.'), ('./0.png', 'a cat'), ('2.png', 'a cow')]
    write_records(records_path, *((image, text, [BOX]) for image, text in lines))
    dataset = GroundingDataset(ann_file=records_path, pipeline=PACK, false_alarms='swap')
    assert {load_epoch(dataset, epoch=epoch)[4].text for epoch in range(20)} == {'a cow'}


@pytest.mark.parametrize(
    ('overrides', 'expected_message'),
    [
        ({'boxes': [[500, 1, 600, 5]]}, 'outside the 120x100 image'),
        ({'width': 100, 'height': 120}, 'for an image of 100x120 pixels'),
    ],
)
def test_dataset_rejects_record_inconsistent_with_image(records_path, overrides, expected_message):
    lines = records_path.read_text().splitlines()
    lines[1] = json.dumps(json.loads(lines[1]) | overrides)
    records_path.write_text('\n'.join(lines))
    with pytest.raises(InputError, match=rf'records\.jsonl:2: .*{expected_message}'):
        load_epoch(GroundingDataset(ann_file=records_path, pipeline=PACK))


def test_edits_and_swaps_follow_false_alarm_ratio(records_path):
    options = dict(ann_file=records_path, pipeline=PACK, false_alarms=['swap', 'edit'])
    generated = load_epoch(GroundingDataset(**options, false_alarm_ratio=3))[12:]
    assert len(generated) == 36 and not any(expression.boxes for expression in generated)
    assert {expression.record.kind == 'swap' for expression in generated} == {True, False}
    sparse = load_epoch(GroundingDataset(**options, false_alarm_ratio=1 / 3))[12:]
    images = [expression.record.image for expression in sparse]
    assert images == ['0.png', '1.png', '2.png', '3.png']


def test_instance_labels_exclude_present_objects_from_false_alarms(records_path):
    texts = ['the dog', 'a pizza', 'a zebra']
    write_records(
        records_path, *((f'{index}.png', text, [BOX]) for index, text in enumerate(texts))
    )
    labels = dict(
        images=[dict(id=0, file_name='0.png', width=120, height=100)],
        categories=[
            dict(id=index, name=name) for index, name in enumerate(['dog', 'pizza', 'zebra'])
        ],
        annotations=[dict(id=index, image_id=0, category_id=index, bbox=BOX) for index in range(2)],
    )
    (instances := records_path.with_name('instances.json')).write_text(json.dumps(labels))
    dataset = GroundingDataset(
        ann_file=records_path, pipeline=PACK, false_alarms='swap', instances=instances
    )
    assert {load_epoch(dataset, epoch=epoch)[3].text for epoch in range(20)} == {'a zebra'}


def test_filters_exclude_records_and_log_counts(records_path, monkeypatch):
    messages = []
    monkeypatch.setattr('irvg_mm.datasets.grounding.log_warning', messages.append)
    write_records(
        records_path, ('0.png', 'two', [BOX, BOX]), ('1.png', 'a', [BOX]), ('2.png', 'b', [])
    )
    records_path.with_name('link.png').symlink_to('1.png')
    test_path = write_records(records_path.with_name('test.jsonl'), ('./link.png', 'other', [BOX]))
    dataset = GroundingDataset(
        ann_file=records_path, pipeline=PACK, skip_several_targets=True, skip_photos_of=test_path
    )
    assert [expression.text for expression in load_epoch(dataset)] == ['b']
    assert [message[: len('excluded 1 of 3 records')] for message in messages] == [
        'excluded 1 of 3 records',
        'excluded 1 of 2 records',
    ]


def test_dataset_rejects_data_without_possible_false_alarms(records_path):
    write_records(records_path, ('0.png', 'the dog', [BOX]), ('1.png', 'the dog', [BOX]))
    with pytest.raises(InputError, match='only 0 of 2 targets allow a false alarm'):
        GroundingDataset(ann_file=records_path, pipeline=PACK, false_alarms='swap')


def test_failed_false_alarm_repeats_target_except_in_test_mode(records_path):
    texts = [('0.png', 'dog'), ('0.png', 'cat'), ('1.png', 'dog'), ('2.png', 'cat')]
    write_records(records_path, *((image, text, [BOX]) for image, text in texts))
    options = dict(ann_file=records_path, pipeline=PACK, false_alarms='swap')
    for test_mode, expected in ((False, [True, True, False, False]), (True, [False, False])):
        generated = load_epoch(GroundingDataset(**options, test_mode=test_mode))[4:]
        assert [bool(expression.boxes) for expression in generated] == expected


OPEN, CLOSED = 'the puppet with its mouth open', 'the puppet with its mouth closed'


@pytest.mark.parametrize('test_mode', [False, True])
@pytest.mark.parametrize(
    ('boxes', 'options'),
    [([BOX], {}), ([BOX], {'indices': 3}), ([BOX, BOX], {'skip_several_targets': True})],
)
def test_false_alarms_respect_other_files_and_excluded_records(
    records_path, boxes, options, test_mode
):
    write_records(
        records_path, ('0.png', OPEN, [BOX]), ('1.png', CLOSED, [BOX]), ('2.png', 'gong', [BOX])
    )
    (directory := records_path.with_name('more')).mkdir()
    extra_path = write_records(directory / 'more.jsonl', ('../0.png', CLOSED.upper(), boxes))
    dataset = GroundingDataset(
        ann_file=[records_path, extra_path],
        pipeline=PACK,
        false_alarms=['swap', 'edit'],
        false_alarm_ratio=10,
        test_mode=test_mode,
        **options,
    )
    absent = [expression for expression in load_epoch(dataset) if not expression.boxes]
    texts = {expression.text for expression in absent if expression.record.image.endswith('0.png')}
    assert texts == {'gong'}


def test_box_generated_images_get_no_false_alarms(records_path, monkeypatch):
    messages = []
    monkeypatch.setattr('irvg_mm.datasets.grounding.log_warning', messages.append)
    lines = [json.loads(line) for line in records_path.read_text().splitlines()]

    def count_absent(*generated_images, **options):
        messages.clear()
        generated_fields = dict(family='colour', category='crate')
        updated_lines = (
            line | generated_fields if line['image'] in generated_images else line for line in lines
        )
        records_path.write_text('\n'.join(map(json.dumps, updated_lines)))
        dataset = GroundingDataset(
            ann_file=records_path, pipeline=PACK, false_alarms=['swap', 'edit'], **options
        )
        return Counter(
            expression.record.image for expression in load_epoch(dataset) if not expression.boxes
        )

    assert count_absent('0.png', '2.png') == {'1.png': 3, '3.png': 3}
    assert not count_absent('0.png', '1.png', '2.png', '3.png')
    (message,) = messages
    assert '0 absent records for 12 targets' in message and 'generated from boxes' in message
    assert not count_absent(false_alarm_ratio=0.01) and not messages


def test_shapes_dataset_ignores_false_alarms_option():
    options = dict(split='train', num_scenes=3, targets=4, edited_and_swapped=1, pipeline=PACK)
    assert len(ShapesDataset(**options, false_alarms=['swap', 'edit'])) == 15


def test_expression_grouping_changes_each_epoch(records_path):
    write_records(
        records_path, *((f'{index % 2}.png', f'cup {index}', [BOX]) for index in range(20))
    )
    dataset = GroundingDataset(ann_file=records_path, pipeline=PACK, texts_per_photo=5)

    def get_first_item(epoch):
        return {
            expression.index
            for expression in dataset[SampleKey(0, epoch, 0)]['data_samples'].expressions
        }

    assert get_first_item(0) != get_first_item(1) == get_first_item(1) < set(range(0, 20, 2))


def test_dataset_keeps_all_boxes_of_record(records_path):
    write_records(records_path, ('0.png', 'both dogs', [[0, 0, 60, 50], [60, 50, 120, 100]]))
    [plural] = load_epoch(GroundingDataset(ann_file=records_path, pipeline=PACK))
    assert plural.boxes == ((0, 0, 0.5, 0.5), (0.5, 0.5, 1, 1))
