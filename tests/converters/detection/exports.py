"""Builders of small exports."""

import json
from pathlib import Path

from PIL import ExifTags, Image

CRATE = [20, 30, 80, 90]
CRATE_LINE = '0 0.25 0.4 0.3 0.4'
# Encloses an 80x20 box centered at (100, 75) and rotated by 30 degrees.
ROTATED_BOX = [60.36, 46.34, 139.64, 103.66]


def write_file(name, text, encoding='utf-8'):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(encoding))


def write_images(*names, orientation=1):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        gray_level = 80 + 3 * len(list(Path().rglob('*')))  # Makes each file distinct.
        Image.new('RGB', (200, 150), (gray_level,) * 3).save(name, exif=exif)


def get_objects(records):
    return {
        record.image: record.extra['objects'] for record in records if 'objects' in record.extra
    }


def make_voc_xml(*instances, name='a.jpg', size=(200, 150)):
    def format_object(label, box, extra_xml=''):
        tags = zip(('xmin', 'ymin', 'xmax', 'ymax'), box, strict=True)
        corners = ''.join(f'<{tag}>{n}</{tag}>' for tag, n in tags)
        return f'<object>{extra_xml}<name>{label}</name><bndbox>{corners}</bndbox></object>'

    instances = instances or [('crate', (21, 31, 80, 90))]
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\r\n<annotation><filename>{name}</filename>'
        f'<size><width>{size[0]}</width><height>{size[1]}</height></size>'
        f'{"".join(format_object(*instance) for instance in instances)}</annotation>'
    )


def make_labelme_document(*shapes, **fields):
    shapes = [
        dict(label='crate', shape_type=shape_type, points=points, group_id=group_id)
        for shape_type, points, group_id in shapes
    ]
    return dict(
        shapes=shapes, imagePath='..\\pics\\a.png', imageWidth=200, imageHeight=150, **fields
    )


def make_label_studio_tasks(image, *annotations, size=(200, 150)):
    """Return (JSON tasks, JSON-MIN tasks). Each annotation is (fields, *region values)."""
    sizes = dict(original_width=size[0], original_height=size[1])
    json_annotations, json_min_tasks = [], []
    for n, (fields, *values) in enumerate(annotations, 1):
        result = [
            dict(from_name='label', image_rotation=0, value=value, **sizes) for value in values
        ]
        json_annotations.append(dict(id=n, result=result, **fields))
        if not fields.get('was_cancelled'):
            json_min_tasks.append(
                dict(
                    img=image, annotation_id=n, label=[value | sizes for value in values], **fields
                )
            )
    json_task = dict(data=dict(img=image), annotations=json_annotations, predictions=[])
    return [json_task], json_min_tasks
