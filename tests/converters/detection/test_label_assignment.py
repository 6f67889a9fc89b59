"""Each label gets the image, the category and the box that its export specifies."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from tests.converters.detection.exports import (
    CRATE,
    CRATE_LINE,
    get_objects,
    make_labelme_document,
    make_voc_xml,
    write_file,
    write_images,
)

RECTANGLE = 'rectangle', [[20, 30], [80, 90]], None
SECOND_CRATE, SECOND_CRATE_LINE = [120, 30, 180, 90], '0 0.75 0.4 0.3 0.4'
CVAT_BOX = '<box {} xtl="20" ytl="30" xbr="80" ybr="90"/>'


def write_labels(directory, stem='a'):
    """Write one crate in the YOLO, VOC and LabelMe formats."""
    write_file(f'{directory}/classes.txt', 'crate')
    write_file(f'{directory}/{stem}.txt', CRATE_LINE)
    write_file(f'{directory}/{stem}.xml', make_voc_xml(name=f'{stem}.jpg'))
    document = make_labelme_document(RECTANGLE) | {'imagePath': f'{stem}.jpg'}
    write_file(f'{directory}/{stem}.json', document)


def write_coco(*instances):
    """Write (image name, category, xywh box) `instances` on 200x150 images, and return argv."""
    names, categories = (sorted({instance[i] for instance in instances}) for i in (0, 1))
    document = dict(
        images=[dict(id=name, file_name=name, width=200, height=150) for name in names],
        categories=[dict(id=name, name=name) for name in categories],
        annotations=[dict(image_id=i, category_id=c, bbox=box) for i, c, box in instances],
    )
    write_file('coco.json', document)
    return 'coco', 'coco.json'


def write_yolo(*lines, config=''):
    write_file('y/data.yaml', f'names: [crate]\n{config}')
    write_file('y/labels/a.txt', '\n'.join(lines))
    write_images('y/images/a.png')
    return 'yolo', 'y'


@pytest.mark.parametrize('name', ['yolo', 'voc', 'labelme'])
def test_image_inside_source_has_priority(run_convert, name):
    write_labels('x/labels')
    write_images('x/a.jpg', 'images/a.jpg')
    assert get_objects(run_convert(name, 'x')[0]) == {'x/a.jpg': {'crate': [CRATE]}}


def test_image_outside_source_is_not_guessed(run_convert, run_failing_convert):
    write_labels('x')
    write_images('images/a.jpg')
    assert 'no images; pass --image-root' in run_failing_convert('yolo', 'x')
    assert list(get_objects(run_convert('voc', 'x')[0])) == ['a.jpg']


def test_missing_image_is_not_taken_from_another_directory(run_convert):
    write_labels('x/train/labels', 'a')
    write_labels('x/train/labels', 'b')
    write_images('x/train/images/a.jpg', 'x/images/b.jpg')
    records, stdout = run_convert('yolo', 'x')
    assert list(get_objects(records)) == ['x/train/images/a.jpg']
    assert '1 (label file without an image)' in stdout


def test_labelme_prefers_named_then_embedded_image(run_convert):
    write_images('l/images/a.png', 'l/a.png', 'pics/a.png')
    data = Path('pics/a.png').read_bytes()
    document = make_labelme_document(RECTANGLE, imageData=base64.b64encode(data).decode())
    write_file('l/a.json', document)
    assert list(get_objects(run_convert('labelme', 'l')[0])) == ['pics/a.png']
    shutil.rmtree('pics')
    [image] = get_objects(run_convert('labelme', 'l')[0])
    assert Path(image).read_bytes() == data


@pytest.mark.parametrize(
    'config',
    [
        'path: {original}\ntrain: images/train\nval: images/val',
        'path: ../training\ntrain: images/train\nval: images/val',
        'train: {original}/images/train\nval: {original}/images/val',
        'path: {original}\ntrain: list.txt',
    ],
)
def test_yolo_reads_copy_instead_of_original(run_convert, tmp_path, config):
    original = tmp_path / 'training'
    write_file('training/data.yaml', 'names: [crate]\n' + config.format(original=original))
    write_file('training/list.txt', f'{original}/images/train/a.jpg\n{original}/images/val/a.jpg')
    for split in ('train', 'val'):
        write_file(f'training/labels/{split}/a.txt', CRATE_LINE)
        write_images(f'training/images/{split}/a.jpg')
    shutil.copytree('training', 'copy', ignore=shutil.ignore_patterns('val'))
    write_file('copy/labels/train/a.txt', SECOND_CRATE_LINE)
    actual = get_objects(run_convert('yolo', 'copy')[0])
    assert actual == {'copy/images/train/a.jpg': {'crate': [SECOND_CRATE]}}


@pytest.mark.parametrize('config', ['path: ../other\ntrain: images', 'train: ../other/images'])
def test_yolo_follows_config_to_another_directory(run_convert, config):
    write_file('project/data.yaml', f'names: [crate]\n{config}')
    write_file('other/labels/a.txt', CRATE_LINE)
    write_images('other/images/a.jpg', 'project/images/a.jpg')
    assert list(get_objects(run_convert('yolo', 'project')[0])) == ['other/images/a.jpg']


@pytest.mark.parametrize('name', ['yolo', 'voc', 'labelme'])
def test_names_that_differ_in_case_are_two_images(run_convert, name):
    for stem in ('aB', 'Ab'):
        write_labels('x', stem)
        write_images(f'x/{stem}.jpg')
    assert set(get_objects(run_convert(name, 'x')[0])) == {'x/aB.jpg', 'x/Ab.jpg'}
    Path('x/Ab.jpg').unlink()
    records, stdout = run_convert(name, 'x')
    assert set(get_objects(records)) == {'x/aB.jpg'} and 'duplicate' not in stdout


@pytest.mark.parametrize(
    ('labels', 'expected_names'),
    [
        (('K', 'k'), ('K', 'k')),
        (('apple (ripe)', 'apple (rotten)'), ('ripe apple', 'rotten apple')),
        (('black-rook', 'black rook'), ('black_rook', 'black rook')),
        (('Apple (ripe)', 'Sack'), ('apple', 'sack')),
    ],
)
def test_distinct_labels_stay_distinct(run_convert, labels, expected_names):
    write_images('a.png')
    first, second = labels
    argv = write_coco(('a.png', first, [20, 30, 60, 60]), ('a.png', second, [120, 30, 60, 60]))
    expected = dict(zip(expected_names, ([CRATE], [SECOND_CRATE]), strict=True))
    assert get_objects(run_convert(*argv)[0]) == {'a.png': expected}
    records, _ = run_convert(*argv, '--names', f'{first}=king', f'{second}=pawn')
    assert get_objects(records) == {'a.png': {'king': [CRATE], 'pawn': [SECOND_CRATE]}}
    records, _ = run_convert(*argv, '--names', f'{first}={second}')
    assert list(get_objects(records)['a.png'].values()) == [[CRATE, SECOND_CRATE]]


@pytest.mark.parametrize(
    ('config', 'classes', 'message'),
    [
        ('nc: 3\nnames: [crate, sack]', '', 'data.yaml: nc is 3, but there are 2 class names'),
        ('names: [crate, ""]', '', 'data.yaml: the name of class 1 is empty'),
        ('task: detect', 'crate\n\nsack\n', 'classes.txt: the name of class 1 is empty'),
        ('task: detect\nnc: 3', 'crate\nsack\n\n', 'classes.txt: nc is 3'),
    ],
)
def test_yolo_rejects_shifted_class_indices(run_failing_convert, config, classes, message):
    argv = write_yolo(CRATE_LINE)
    write_file('y/data.yaml', config)
    write_file('y/classes.txt', classes)
    assert message in run_failing_convert(*argv)


@pytest.mark.parametrize(
    'suffixes',
    [('2', '3'), ('0.91 1', '0.5 1'), ('0.91 17', '0.5'), ('0.91 0', '0.5 0'), ('1 0.91', '2 0.5')],
)
def test_yolo_ignores_confidence_and_track_id(run_convert, suffixes):
    argv = write_yolo(f'{CRATE_LINE} {suffixes[0]}', f'{SECOND_CRATE_LINE} {suffixes[1]}')
    assert get_objects(run_convert(*argv)[0])['y/images/a.png'] == {'crate': [CRATE, SECOND_CRATE]}


def test_yolo_rejects_line_that_may_be_triangle_or_tracked_box(run_convert, run_failing_convert):
    assert 'track ID' in run_failing_convert(*write_yolo('0 .9 .5 .3 .4 .91 1'))
    records, _ = run_convert(*write_yolo('0 .9 .5 .3 .4 .91 2'))
    assert get_objects(records)['y/images/a.png'] == {'crate': [[150, 45, 210, 105]]}


def test_yolo_counts_box_with_negative_size(run_failing_convert):
    assert '1 (inverted box)' in run_failing_convert(*write_yolo('0 .5 .5 -.2 .4'))


def test_yolo_ignores_empty_kpt_shape(run_convert):
    records, _ = run_convert(*write_yolo('0 .1 .2 .4 .3 .2 .6', config='kpt_shape:'))
    assert get_objects(records)['y/images/a.png'] == {'crate': [CRATE]}


@pytest.mark.parametrize('location', ['first', '../datasets/first'])
def test_yolo_resolves_path_against_datasets_directory(run_convert, location):
    write_file('project/first.yaml', f'names: [crate]\npath: {location}\ntrain: images/train')
    for name in ('first', 'second'):
        write_file(f'project/datasets/{name}/labels/train/a.txt', CRATE_LINE)
        write_images(f'project/datasets/{name}/images/train/a.jpg')
    records, _ = run_convert('yolo', 'project/first.yaml')
    assert list(get_objects(records)) == ['project/datasets/first/images/train/a.jpg']


def test_voc_uses_declared_path_unless_source_has_image(run_convert, tmp_path):
    path_xml = f'<path>{tmp_path}/pics/a.jpg</path><size>'
    write_file('v/a.xml', make_voc_xml().replace('<size>', path_xml))
    write_images('pics/a.jpg')
    assert list(get_objects(run_convert('voc', 'v')[0])) == ['pics/a.jpg']
    write_images('v/a.jpg')
    assert list(get_objects(run_convert('voc', 'v')[0])) == ['v/a.jpg']


@pytest.mark.parametrize('fields', [{'ignore': 1}, {'attributes': {'difficult': True}}])
def test_coco_respects_difficult_flag(run_convert, fields):
    argv = write_coco(('a.png', 'crate', [20, 30, 60, 60]), ('a.png', 'crate', [120, 30, 60, 60]))
    document = json.loads(Path('coco.json').read_text())
    document['annotations'][1] |= fields
    write_file('coco.json', document)
    records, stdout = run_convert(*argv)
    assert {box for record in records for box in record.boxes} == {tuple(CRATE)}
    assert '1 (box marked difficult)' in stdout


def test_labelme_counts_shape_without_points_and_omits_ignore_flag(run_convert):
    document = make_labelme_document(RECTANGLE, ('polygon', [], None), flags={'__ignore__': True})
    document['shapes'][1]['label'] = 'sack'
    write_file('l/a.json', document)
    records, stdout = run_convert('labelme', 'l')
    assert records[0].extra['partly_labelled'] == ['sack'] and '1 (shape without a box)' in stdout


def test_yolo_reads_triangle_at_image_edge_among_polygons(run_convert):
    argv = write_yolo('0 .5 .5 .2 .4 .9 1', '0 .1 .2 .4 .3 .2 .6')
    actual = get_objects(run_convert(*argv)[0])['y/images/a.png']
    assert actual == {'crate': [[40, 60, 180, 150], CRATE]}


@pytest.mark.parametrize(
    'keypoints', ['.2 .3 2 .3 .3 2', '0 0 0 0 0 0', '.2 .3 .3 .5', '.2 .3 .9 .3 .5 .8', '.2 .3 2']
)
def test_yolo_rejects_possible_pose_without_kpt_shape(run_convert, run_failing_convert, keypoints):
    line = f'{CRATE_LINE} {keypoints}'
    error_line = run_failing_convert(*write_yolo(line))
    assert 'a.txt:1' in error_line and 'kpt_shape' in error_line and 'polygon' in error_line
    records, _ = run_convert(*write_yolo(line, config='kpt_shape: [2, 3]'))
    assert get_objects(records)['y/images/a.png'] == {'crate': [CRATE]}


def test_yolo_task_selects_polygon(run_convert):
    records, _ = run_convert(*write_yolo(f'{CRATE_LINE} .2 .3 .3 .5', config='task: segment'))
    assert get_objects(records)['y/images/a.png'] == {'crate': [[40, 45, 60, 75]]}


def test_exif_orientation_is_decided_for_all_images(run_convert, run_failing_convert):
    write_images('a.jpg', 'b.jpg', 'c.jpg', orientation=6)
    instances = ('a.jpg', 'crate', [10, 20, 50, 80]), ('b.jpg', 'crate', [30, 120, 60, 70])
    assert get_objects(run_convert(*write_coco(*instances))[0]) == {
        'a.jpg': {'crate': [[10, 20, 60, 100]]},
        'b.jpg': {'crate': [[30, 120, 90, 190]]},
    }
    error_line = run_failing_convert(*write_coco(*instances, ('c.jpg', 'crate', [130, 9, 60, 70])))
    assert '"b.jpg" was labeled with its EXIF orientation, and "c.jpg" without' in error_line


def test_voc_counts_inverted_box_and_reads_every_bndbox(run_convert, run_failing_convert):
    write_images('v/a.jpg')
    inverted = 'sack', (80, 31, 21, 90)
    write_file('v/a.xml', make_voc_xml(inverted))
    assert '1 (inverted box)' in run_failing_convert('voc', 'v')
    bndbox = '<bndbox><xmin>21</xmin><ymin>31</ymin><xmax>80</xmax><ymax>90</ymax></bndbox>'
    write_file('v/a.xml', make_voc_xml(inverted, ('crate', (121, 31, 180, 90), bndbox)))
    records, stdout = run_convert('voc', 'v')
    assert get_objects(records) == {'v/a.jpg': {'crate': [CRATE, SECOND_CRATE]}}
    assert records[0].extra['partly_labelled'] == ['sack'] and '1 (inverted box)' in stdout


def test_xml_reader_names_unsupported_encoding(run_failing_convert):
    write_file('a.xml', make_voc_xml().replace('utf-8', 'GB2312'))
    assert 'a.xml: unsupported encoding="GB2312"' in run_failing_convert('voc', 'a.xml')


def test_labelme_respects_difficult_and_counts_ignored_regions(run_convert):
    document = make_labelme_document(
        RECTANGLE, ('rectangle', [[120, 30], [180, 90]], None), RECTANGLE, flags={'dog': True}
    )
    document['shapes'][1]['difficult'] = True
    document['shapes'][2]['label'] = '__ignore__'
    write_file('l/a.json', document)
    records, stdout = run_convert('labelme', 'l')
    assert {box for record in records for box in record.boxes} == {tuple(CRATE)}
    assert '1 (box marked difficult)' in stdout and '1 (ignored region)' in stdout
    assert records[0].extra['partly_labelled'] == ['dog']


def test_cvat_tag_prevents_false_alarm(run_convert):
    images = ''.join(
        f'<image name="{label}.jpg" width="200" height="150"><tag label="dog"/>'
        + CVAT_BOX.format(f'label="{label}"')
        + '</image>'
        for label in ('dog', 'crate')
    )
    write_file('a.xml', f'<annotations>{images}</annotations>')
    records, stdout = run_convert('cvat', 'a.xml')
    dog_records = [record for record in records if record.extra['category'] == 'dog']
    assert {record.image for record in dog_records} == {'dog.jpg'}
    assert 'name' in {record.extra['family'] for record in dog_records}
    assert '1 (tag without a box)' in stdout and 'video' not in records[0].extra


def write_cvat_video(task_fields, tracks=''):
    size = '<original_size><width>200</width><height>150</height></original_size>'
    meta = f'<meta><task>{task_fields}</task>{size}<source>a.mp4</source></meta>'
    tracks += '<track label="crate">' + CVAT_BOX.format('frame="2"') + '</track>'
    write_file('a.xml', f'<annotations>{meta}{tracks}</annotations>')
    return 'cvat', 'a.xml'


def test_cvat_counts_skeleton_track(run_convert):
    points = '<track label="hook"><points frame="2" points="150,40"/></track>'
    argv = write_cvat_video('', f'<track label="crane"><skeleton frame="2"/>{points}</track>')
    records, stdout = run_convert(*argv)
    assert get_objects(records) == {'frame_000002': {'crate': [CRATE]}}
    assert '1 (shape without a box), such as "crane"' in stdout


def test_cvat_includes_empty_frames_of_task(run_convert):
    frames = '<start_frame>2</start_frame><stop_frame>6</stop_frame>'
    argv = write_cvat_video(f'{frames}<frame_filter>step=2</frame_filter>')
    assert '2 (image with no box' in run_convert(*argv)[1]
    assert get_objects(run_convert(*argv, '--boxless-is-empty')[0]) == {
        'frame_000002': {'crate': [CRATE]},
        'frame_000004': {},
        'frame_000006': {},
    }


def test_cvat_gives_each_video_a_distinct_name(run_convert):
    names = []
    for fields in ('<created>1</created>', '<created>2</created>', '<id>1</id>', '<id>2</id>'):
        [name] = {record.extra['video'] for record in run_convert(*write_cvat_video(fields))[0]}
        names.append(name)
    assert names[0] == 'a.mp4 (1)' and len(set(names)) == 4


def make_region(x, to_name='image', **value):
    value |= dict(x=x, y=20, width=30, height=40)
    return dict(id=f'r{x}', to_name=to_name, original_width=200, original_height=150, value=value)


def write_label_studio(data, *results):
    write_file('s.json', [dict(data=data, annotations=[dict(result=results)])])
    return 'labelstudio', 's.json'


@pytest.mark.parametrize(
    'results',
    [
        [make_region(10), make_region(10, choices=['crate'])],
        [make_region(10), dict(id='r10', value=dict(taxonomy=[['container', 'crate']]))],
        [make_region(10, rectanglelabels=['crate']), make_region(10, choices=['damaged'])],
    ],
)
def test_label_studio_uses_choice_only_without_label(run_convert, results):
    records, _ = run_convert(*write_label_studio(dict(image='a.png'), *results))
    assert get_objects(records) == {'a.png': {'crate': [CRATE]}}


@pytest.mark.parametrize('choice', ['dog', {'choices': ['dog', 'crate']}])
def test_label_studio_json_min_choice_prevents_false_alarm(run_convert, choice):
    region = make_region(10)['value'] | dict(original_width=200, original_height=150)
    tasks = [
        dict(image=f'{label}.png', choice=choice, label=[region | {'rectanglelabels': [label]}])
        for label in ('crate', 'dog')
    ]
    write_file('s.json', tasks)
    records, stdout = run_convert('labelstudio', 's.json')
    assert {record.image for record in records if record.extra['category'] == 'dog'} == {'dog.png'}
    assert 'tag without a box' in stdout


@pytest.mark.parametrize('name', ['a.jpg', 'a.png', 'a.webp', 'a.avif'])
def test_exif_orientation_applies_to_each_image_format(run_convert, name):
    write_images(name, orientation=6)
    records, _ = run_convert(*write_coco((name, 'crate', [130, 10, 60, 70])))
    assert get_objects(records) == {name: {'crate': [[70, 130, 140, 190]]}}


def test_label_studio_assigns_regions_to_their_images(run_convert, run_failing_convert):
    first, second = (make_region(x, labels=['crate']) for x in (10, 60))
    expected = {'a.png': {'crate': [CRATE]}, 'b.png': {'crate': [SECOND_CRATE]}}
    data = dict(image='a.png', image2='b.png')
    argv = write_label_studio(data, first, second | {'to_name': 'image2'})
    assert get_objects(run_convert(*argv)[0]) == expected
    argv = write_label_studio(
        dict(pages=['a.png', 'b.png']), first | {'item_index': 0}, second | {'item_index': 1}
    )
    assert get_objects(run_convert(*argv)[0]) == expected
    argv = write_label_studio(data | {'image2': 'files/7'}, first, second | {'to_name': 'image2'})
    assert list(get_objects(run_convert(*argv)[0])) == ['a.png', 'files/7']
    argv = write_label_studio(data, first | {'to_name': 'left'})
    assert 'identifies none of them' in run_failing_convert(*argv)
