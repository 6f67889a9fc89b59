import json

import pytest

from irvg_mm.errors import InputError
from irvg_mm.records.coco import Instance, InstanceLabels, read_coco

ANNOTATION = {'image_id': 1, 'category_id': 7, 'bbox': [1, 2, 3, 4], 'segmentation': [[1, 2]]}
COCO = {
    'categories': [{'id': 7, 'name': 'Hot_Dog'}, {'id': 8, 'name': 'person'}],
    'images': [
        {'id': 1, 'file_name': 'COCO_train2014_000000000025.jpg', 'width': 64, 'height': 48},
        {'id': 2, 'file_name': 'yard\\empty.png'},
    ],
    'annotations': [ANNOTATION, ANNOTATION, ANNOTATION | {'category_id': 8, 'iscrowd': 1}],
}


def write_coco_file(tmp_path, document):
    path = tmp_path / 'labels.json'
    path.write_text(json.dumps(document), encoding='utf-8-sig')
    return path


def test_instance_labels_match_by_file_name(tmp_path):
    labels = InstanceLabels(write_coco_file(tmp_path, COCO))
    assert labels.categories == {'hot dog', 'person'}
    for name in ('000000000025.jpg', 'a/b/COCO_train2014_000000000025.jpg'):
        assert labels.get_categories(name) == {'hot dog', 'person'}
    assert labels.get_categories('empty.png') is None
    assert labels.get_categories('000000000026.jpg') is None


def test_read_coco_converts_boxes_to_xyxy(tmp_path):
    image = read_coco(write_coco_file(tmp_path, COCO)).images[0]
    assert (image.width, image.height) == (64, 48)
    assert image.instances[2] == Instance('person', (1, 2, 4, 6), True)


@pytest.mark.parametrize(
    ('document', 'expected_message'),
    [
        ([], 'expected a list under "images"'),
        (COCO | {'annotations': [ANNOTATION, 3]}, 'entry 2 of "annotations": expected'),
        (COCO | {'annotations': [ANNOTATION | {'image_id': 9}]}, '"image_id" is 9'),
        (COCO | {'annotations': [ANNOTATION | {'category_id': []}]}, 'a number or a string'),
        (COCO | {'annotations': [ANNOTATION | {'bbox': [1, 2]}]}, 'four numbers'),
        (COCO | {'images': COCO['images'] * 2}, 'entry 3 of "images": the id 1 is used twice'),
    ],
)
def test_read_coco_reports_invalid_entry(tmp_path, document, expected_message):
    with pytest.raises(InputError, match=f'labels.json: .*{expected_message}'):
        InstanceLabels(write_coco_file(tmp_path, document))
