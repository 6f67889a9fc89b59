"""The exports of annotation tools, built from each format's specification."""

import base64
import json
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from irvg_mm.converters.detection import voc
from irvg_mm.records.photos import read_photo
from tests.converters.detection.exports import (
    CRATE,
    CRATE_LINE,
    ROTATED_BOX,
    get_objects,
    make_label_studio_tasks,
    make_labelme_document,
    make_voc_xml,
    write_file,
    write_images,
)


def test_voc_converts_one_based_boxes_and_keeps_difficult_objects(run_convert):
    part = '<part><name>lid</name><bndbox><xmin>5</xmin></bndbox></part><difficult>1</difficult>'
    instances = ('crate', (21, 31, 80, 90)), ('crate', (121, 31, 180, 90), part), ('sack', (9,) * 4)
    write_file('v/a.xml', make_voc_xml(*instances))
    write_images('v/a.jpg')
    records, stdout = run_convert('voc', 'v')
    assert get_objects(records) == {'v/a.jpg': {'crate': [CRATE, [120, 30, 180, 90]]}}
    assert {box for record in records for box in record.boxes} == {tuple(CRATE)}
    assert 'name' not in {record.extra['family'] for record in records}
    assert '1 (box marked difficult)' in stdout and '1 (box without area)' in stdout
    write_file('v/a.xml', make_voc_xml(('crate', (0, 30, 80, 90))))
    assert get_objects(run_convert('voc', 'v/a.xml')[0]) == {
        'v/a.jpg': {'crate': [[0, 30, 80, 90]]}
    }


@pytest.mark.parametrize(
    ('arguments', 'expected_stems'),
    [
        ('kit', 'ab'),
        ('kit/2007/Annotations', 'ab'),
        ('kit/2007/ImageSets/Main/val.txt', 'b'),
        ('kit --split train test', 'ac'),
        ('kit --split Valid,test', 'bc'),
        ('kit --split all', 'abcd'),
    ],
)
def test_voc_selects_image_sets(run_convert, arguments, expected_stems):
    for name in 'abcd':
        write_file(f'kit/2007/Annotations/{name}.xml', make_voc_xml(name='renamed.jpg'))
        write_images(f'kit/2007/JPEGImages/{name}.jpg')
    lists = dict(train='a', val='b', trainval='a\nb', test='c', crate_train='a  1\nc -1')
    for name, text in lists.items():
        write_file(f'kit/2007/ImageSets/Main/{name}.txt', text)
    actual = get_objects(run_convert('voc', *arguments.split())[0])
    assert ''.join(Path(image).stem for image in actual) == expected_stems


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_voc_and_yolo_read_windows_files_and_count_unmatched_files(run_convert, encoding):
    write_file('v/train/A.XML', make_voc_xml(name='C:\\é\\a.jpg'), encoding)
    write_file('v/train/missing.xml', make_voc_xml(name='missing.jpg'), encoding)
    write_file('v/test/b.xml', make_voc_xml(name='b.jpg'), encoding)
    write_file('v/train/._A.XML', '\0')
    write_images('v/train/a.JPG', 'v/train/unlabeled.jpg', 'v/test/b.jpg')
    records, stdout = run_convert('voc', 'v')
    assert get_objects(records) == {'v/train/a.JPG': {'crate': [CRATE]}}
    assert '1 (image not found)' in stdout and '1 (image with no label file' in stdout
    write_file('y/obj.data', 'names = data\\obj.names\r\ntrain = data\\train.txt\r\n', encoding)
    write_file('y/obj.names', 'crate\r\n\r\n', encoding)
    write_file('y/train.txt', 'data\\obj\\a.jpg\r\n\r\ndata\\obj\\missing.jpg\r\n', encoding)
    for name in ('A.TXT', 'missing.txt'):
        write_file(f'y/obj/{name}', f'\r\n{CRATE_LINE} \r\n\r\n', encoding)
    write_images('y/obj/a.JPG')
    for source in ('y', 'y/obj.data', 'y/obj.names'):
        records, stdout = run_convert('yolo', source)
        assert get_objects(records) == {'y/obj/a.JPG': {'crate': [CRATE]}}
        assert '1 (label file without an image)' in stdout


@pytest.mark.parametrize(
    ('layout', 'config'),
    [
        (
            '{split}/{subdirectory}',
            'train: ../train/images\nval: ../valid/images\ntest: ../test/images',
        ),
        ('{split}/{subdirectory}', 'train: /u/me/train/images\nval: D:\\me\\valid\\images\ntest:'),
        ('{subdirectory}/{split}', 'path: ../sets/x\ntrain: [images/train]\nval: images/valid'),
        ('sub/{subdirectory}/{split}', 'path: sub\ntrain: images/train\nval: images/valid'),
        ('{subdirectory}/{split}', 'train: list.txt\nval: /missing/val/images'),
        ('{subdirectory}/{split}', ''),
    ],
)
def test_yolo_resolves_configured_paths(run_convert, layout, config):
    write_file('y/data.yaml', f'{config}\nnames:\n  0: no\n')
    write_file('y/list.txt', './images/train/train_1.jpg\n/u/me/images/valid/valid_1.jpg\n')
    names = []
    for split in ('train', 'valid', 'test'):
        write_file(
            f'y/{layout.format(split=split, subdirectory="labels")}/{split}_1.txt', CRATE_LINE
        )
        names.append(f'y/{layout.format(split=split, subdirectory="images")}/{split}_1.jpg')
    write_images(*names)
    assert get_objects(run_convert('yolo', 'y/data.yaml')[0]) == {
        n: {'no': [CRATE]} for n in names[:2]
    }


@pytest.mark.parametrize(
    ('line', 'config'),
    [
        (f'{CRATE_LINE} 0.93', ''),
        ('0 0.1 0.2 0.4 0.3 0.2 0.6', ''),
        ('0 0.1 0.4 0.25 0.2 0.4 0.4 0.25 0.6', ''),
        (f'{CRATE_LINE} 0.9 0.9 2 0.8 0.8 1', 'kpt_shape: [2, 3]'),
    ],
)
def test_yolo_reads_polygons_and_poses(run_convert, line, config):
    write_file('y/data.yaml', f'names: [crate]\n{config}')
    write_file('y/labels/a.txt', line)
    write_images('y/images/a.png')
    assert get_objects(run_convert('yolo', 'y')[0]) == {'y/images/a.png': {'crate': [CRATE]}}


def test_yolo_uses_nearest_class_names_file(run_convert, run_failing_convert):
    for split, names in [('train', 'cat\ndog'), ('val', 'dog\ncat')]:
        write_file(f'y/{split}/classes.txt', names)
        write_file(f'y/{split}/day/a.txt', CRATE_LINE)
        write_images(f'y/{split}/day/a.png')
    actual = get_objects(run_convert('yolo', 'y')[0])
    assert actual == {'y/train/day/a.png': {'cat': [CRATE]}, 'y/val/day/a.png': {'dog': [CRATE]}}
    write_file('y/more/a.txt', CRATE_LINE)
    write_images('y/more/a.png')
    assert 'more: the directory has no classes.txt' in run_failing_convert('yolo', 'y')
    write_file('y/data.yaml', 'names: [cat, dog]\ntrain: train\nval: val')
    records, stdout = run_convert('yolo', 'y')
    assert get_objects(records)['y/val/day/a.png'] == {'cat': [CRATE]}
    assert stdout.count('not used') == 1 and 'val/classes.txt' in stdout


@pytest.mark.parametrize('name', ['yolo', 'voc', 'labelme'])
def test_image_matcher_counts_every_unlabeled_image(run_convert, name):
    write_file('x/classes.txt', 'crate')
    write_file('x/labels/train/a.txt', CRATE_LINE)
    write_file('x/labels/train/a.xml', make_voc_xml())
    shapes = make_labelme_document(('rectangle', [[20, 30], [80, 90]], None))
    write_file('x/labels/train/a.json', shapes | {'imagePath': 'a.jpg'})
    write_images(
        *(f'x/images/{n}' for n in ('train/a.jpg', 'train/a.png', 'train/2/b.jpg', 'val/c.jpg'))
    )
    records, stdout = run_convert(name, 'x', '--boxless-is-empty')
    assert get_objects(records) == {'x/images/train/a.jpg': {'crate': [CRATE]}}
    assert '1 (image with the stem of a labeled image), such as "a.png"' in stdout
    assert '2 (image outside the labeled directories)' in stdout


def test_yolo_split_includes_unlabeled_subdirectories(run_convert):
    write_file('y/data.yaml', 'names: [crate]\ntrain: images/train')
    write_file('y/labels/train/a.txt', CRATE_LINE)
    write_images('y/images/train/a.jpg', 'y/images/train/day2/b.jpg')
    assert '1 (image with no label file' in run_convert('yolo', 'y')[1]
    records, _ = run_convert('yolo', 'y', '--boxless-is-empty')
    assert get_objects(records)['y/images/train/day2/b.jpg'] == {}


def test_yolo_error_includes_missing_split(run_failing_convert):
    write_file('y/data.yaml', 'names: [crate]\ntrain: images/train')
    error_line = run_failing_convert('yolo', 'y')
    assert 'no YOLO label files' in error_line and 'the split train was not found' in error_line


def test_voc_convert_returns_notes_without_printing(capsys):
    for split in ('train', 'test'):
        write_file(f'v/{split}/a.xml', make_voc_xml())
        write_images(f'v/{split}/a.jpg')
    conversion = voc.convert(Path('v'), Path('out.jsonl'))
    assert list(conversion.rows)
    assert conversion.summary.notes[0].startswith('selected 1 of 2 images, from train')
    assert capsys.readouterr().out == ''


def test_voc_reports_first_size_mismatch(run_failing_convert):
    for name in 'abcd':
        write_file(
            f'v/{name}.xml',
            make_voc_xml(name=f'{name}.jpg', size=(200 if name == 'a' else 400, 150)),
        )
        write_images(f'v/{name}.jpg')
    assert 'b.jpg: the upright image is 200x150' in run_failing_convert('voc', 'v')


def test_yolo_takes_missing_class_names_from_flag(run_convert, run_failing_convert):
    write_file('y/a.txt', CRATE_LINE)
    write_images('y/a.png', 'y/b.png')
    assert 'a.txt:1: class 0 has no name' in run_failing_convert('yolo', 'y')
    records, _ = run_convert('yolo', 'y', '--names', '0=crate', '--boxless-is-empty')
    assert get_objects(records) == {'y/a.png': {'crate': [CRATE]}, 'y/b.png': {}}


@pytest.mark.parametrize(
    ('name', 'text', 'message'),
    [
        ('a.txt', '0 50 60 60 60', 'are these pixels'),
        ('a.txt', '0 0,25 0.4 0.3 0.4', 'expected a number, got "0,25"'),
        ('a.txt', '0 nan 0.4 0.3 0.4', 'expected a number'),
        ('a.txt', '0 0.2 0.4', 'got 3 numbers'),
        ('data.yaml', 'names: !!python/object/apply:os.mkdir [[created]]', 'expected names as'),
        ('data.yaml', 'names: [a', 'not YAML'),
    ],
)
def test_yolo_rejects_invalid_input(run_failing_convert, name, text, message):
    write_file('y/data.yaml', 'names: [crate]')
    write_file('y/a.txt', CRATE_LINE)
    write_file(f'y/{name}', text)
    write_images('y/a.png')
    assert message in run_failing_convert('yolo', 'y')


@pytest.mark.parametrize('name', ['voc', 'cvat'])
@pytest.mark.parametrize('entity', ['"crate"', 'SYSTEM "other.txt"'])
def test_xml_reader_rejects_doctype(run_failing_convert, name, entity):
    write_file('other.txt', 'crate')
    write_file('a.xml', f'<!DOCTYPE a [<!ENTITY e {entity}>]><annotation>&e;</annotation>')
    assert 'DOCTYPE' in run_failing_convert(name, 'a.xml')


@pytest.mark.parametrize('orientation', range(2, 9))
def test_exif_orientation_transforms_boxes_drawn_on_stored_pixels(run_convert, orientation):
    write_images('v/b.jpg', orientation=6)
    stored, exif = Image.new('L', (200, 150)), Image.Exif()
    stored.paste(255, CRATE)
    exif[ExifTags.Base.Orientation] = orientation
    stored.save('v/a.jpg', exif=exif)
    write_file('v/a.xml', make_voc_xml())
    write_file('v/b.xml', make_voc_xml(name='b.jpg'))
    box = Image.fromarray(read_photo('v/a.jpg')[..., 0] > 128).getbbox()
    assert get_objects(run_convert('voc', 'v')[0])['v/a.jpg'] == {'crate': [list(box)]}


def test_exif_orientation_keeps_upright_boxes(run_convert):
    write_images('v/a.jpg', orientation=6)
    write_file('v/a.xml', make_voc_xml(size=(150, 200)))
    assert get_objects(run_convert('voc', 'v')[0]) == {'v/a.jpg': {'crate': [CRATE]}}
    write_file('v/a.txt', '0 0.5 0.5 0.2 0.2')
    records, _ = run_convert('yolo', 'v', '--names', '0=crate')
    assert get_objects(records) == {'v/a.jpg': {'crate': [[60, 80, 90, 120]]}}


@pytest.mark.parametrize(
    ('shapes', 'box'),
    [
        ('<box {} xtl="60" ytl="65" xbr="140" ybr="85" rotation="30.00"/>', ROTATED_BOX),
        ('<ellipse {} cx="100" cy="75" rx="40" ry="10" rotation="90"/>', [90, 35, 110, 115]),
        ('<mask {} rle="0, 3600" left="20" top="30" width="60" height="60"/>', CRATE),
        (
            '<polygon {0} group_id="1" points="20,30;40,30;30,50"/>'
            '<polygon {0} group_id="1" points="60,70;80,70;70,90"/>',
            CRATE,
        ),
    ],
)
def test_cvat_reads_shapes_and_subsets(run_convert, shapes, box):
    shapes = shapes.format('label="crate"') + '<tag label="day"/><points label="ant" points="1,1"/>'
    image = '<image id="0" name="a.jpg" subset="{}" width="200" height="150">{}</image>'
    images = image.format('Train', shapes) + image.format('Test', shapes)
    write_file('c/annotations.xml', f'<annotations>{images}</annotations>')
    write_images('c/images/Train/a.jpg', 'c/images/Test/a.jpg', 'c/images/Train/unlabeled.jpg')
    write_images('c/images/Train/a.png', 'c/images/Train/day2/b.jpg')
    records, stdout = run_convert('cvat', 'c')
    assert get_objects(records) == {'c/images/Train/a.jpg': {'crate': [box]}}
    assert records[0].extra['partly_labelled'] == ['ant', 'day']
    assert '1 (shape without a box)' in stdout and '3 (unlisted image)' in stdout


def test_cvat_reads_video_tracks(run_convert):
    box = '<box frame="{}" outside="{}" xtl="20" ytl="30" xbr="80" ybr="90"/>'
    track = f'<track id="0" label="crate">{box.format(7, 0)}{box.format(8, 1)}</track>'
    size = '<original_size><width>200</width><height>150</height></original_size>'
    write_file(
        'c/annotations.xml', f'<annotations><meta><task>{size}</task></meta>{track}</annotations>'
    )
    write_images('c/images/frame_000007.PNG', 'c/images/frame_000008.PNG')
    assert get_objects(run_convert('cvat', 'c')[0]) == {
        'c/images/frame_000007.PNG': {'crate': [CRATE]}
    }


@pytest.mark.parametrize(
    'shapes',
    [
        [('rectangle', [[80, 30], [20, 90]], None)],
        [('circle', [[50, 60], [68, 84]], None)],
        [('mask', [[20, 30], [79, 89]], None)],
        [('oriented_rectangle', [[50, 30], [80, 60], [50, 90], [20, 60]], None)],
        [
            ('polygon', [[20, 30], [40, 30], [30, 50]], 0),
            (None, [[60, 70], [80, 70], [70, 90]], 0),
            ('point', [[1, 1]], 0),
        ],
    ],
)
def test_labelme_encloses_each_shape_type(run_convert, shapes):
    write_file('l/a.json', make_labelme_document(*shapes))
    write_images('pics/a.png')
    assert get_objects(run_convert('labelme', 'l')[0]) == {'pics/a.png': {'crate': [CRATE]}}


def test_labelme_extracts_embedded_image_only_on_success(run_convert, run_failing_convert):
    write_images('x.png')
    data = Path('x.png').read_bytes()
    shape = 'rectangle', [[20, 30], [80, 90]], None
    write_file('l/a.json', make_labelme_document(shape, imageData=base64.b64encode(data).decode()))
    assert 'no box can be described' in run_failing_convert(
        'labelme', 'l', '--partly-labelled', 'all'
    )
    [image] = get_objects(run_convert('labelme', 'l/a.json')[0])
    assert image.startswith('out_photos/') and Path(image).read_bytes() == data


@pytest.mark.parametrize('is_json_min', [False, True])
@pytest.mark.parametrize(
    ('values', 'box'),
    [
        ([dict(x=10, y=20, width=30, height=40, rectanglelabels=['Crate'])], CRATE),
        (
            [dict(x=40, y=20, width=40, height=10, rotation=90, rectanglelabels=['Crate'])],
            [65, 30, 80, 110],
        ),
        ([dict(points=[[10, 20], [40, 30], [20, 60]], polygonlabels=['Crate'])], CRATE),
        ([dict(x=25, y=40, radiusX=15, radiusY=20, ellipselabels=['Crate'])], CRATE),
        (
            [
                dict(x=10, y=20, width=30, height=40, **fields)
                for fields in ({}, {'labels': ['Crate']})
            ],
            CRATE,
        ),
    ],
)
def test_label_studio_reads_latest_annotation(run_convert, values, box, is_json_min):
    wrong_region = dict(x=1, y=1, width=50, height=50, rectanglelabels=['Sack'])
    annotations = (
        (dict(updated_at='2025-02'), *values),
        (dict(updated_at='2025-01'), wrong_region),
        (dict(updated_at='2025-03', was_cancelled=True), wrong_region),
    )
    tasks = make_label_studio_tasks('/data/upload/1/0a1b2c3d-a%20b.jpg', *annotations)[is_json_min]
    write_file(
        's/project.json', tasks + make_label_studio_tasks('c.jpg', annotations[2])[is_json_min]
    )
    write_images('s/images/a b.jpg', 's/images/c.jpg')
    records, stdout = run_convert('labelstudio', 's', '--boxless-is-empty')
    assert get_objects(records) == {'s/images/a b.jpg': {'crate': [box]}}
    assert 'partly_labelled' not in records[0].extra and '1 (superseded annotation' in stdout


def test_formats_agree_on_real_dataset(run_convert, real_data_root):
    root = real_data_root / 'own/formats'

    def convert_boxes(*arguments):
        actual = get_objects(run_convert(*arguments)[0]).items()
        return {
            (Path(image).name, name): category_boxes
            for image, groups in actual
            for name, category_boxes in groups.items()
        }

    coco, tasks = json.loads((root / 'coco.json').read_text()), []
    names = {category['id']: category['name'] for category in coco['categories']}
    for image in coco['images']:
        size = image['width'], image['height']
        values = [
            {
                key: 100 * annotation['bbox'][n] / size[n % 2]
                for n, key in enumerate(['x', 'y', 'width', 'height'])
            }
            | {'rectanglelabels': [names[annotation['category_id']]]}
            for annotation in coco['annotations']
            if annotation['image_id'] == image['id']
        ]
        tasks += make_label_studio_tasks(
            f'/data/upload/1/{image["file_name"]}', ({}, *values), size=size
        )[0]
    write_file('studio.json', tasks)
    expected = convert_boxes('coco', root / 'coco.json')
    assert sum(map(len, expected.values())) == 273
    for arguments, count, tolerance in [
        (('cvat', root / 'cvat.xml'), 273, 0),
        (('labelstudio', 'studio.json', '--image-root', root / 'images'), 273, 0),
        (('yolo', root / 'darknet', '--image-root', root / 'images'), 273, 0.01),
        (('labelme', root / 'labelme', '--image-root', root / 'images'), 31, 0),
        (('voc', root / 'voc'), 273, 1),  # The other files treat VOC's coordinates as 0-based.
    ]:
        actual = convert_boxes(*arguments)
        assert sum(map(len, actual.values())) == count
        for key, category_boxes in actual.items():
            for box, other in zip(sorted(category_boxes), sorted(expected[key]), strict=True):
                assert box == pytest.approx(other, abs=tolerance)
