import json
import shutil

import pytest
from PIL import Image

from irvg_mm.datasets import GroundingDataset
from irvg_mm.engine.dataset_summary import summarize_dataset


def compute_digest(file, **options):
    return summarize_dataset(GroundingDataset(ann_file=str(file), pipeline=[], **options))['digest']


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_digest_ignores_paths_and_json_layout(records_path, tmp_path_factory):
    copy_directory = shutil.copytree(
        records_path.parent, tmp_path_factory.mktemp('moved') / 'data', copy_function=shutil.copy
    )
    absolute_lines = [
        line | {'image': str(copy_directory / line['image'])} for line in read_jsonl(records_path)
    ]
    (copy_directory / 'renamed.jsonl').write_text(
        '\n'.join(json.dumps(line, sort_keys=True) for line in absolute_lines)
    )
    summary = summarize_dataset(
        GroundingDataset(ann_file=str(copy_directory / 'renamed.jsonl'), pipeline=[])
    )
    assert summary == dict(
        files=['renamed.jsonl'], records=len(absolute_lines), digest=compute_digest(records_path)
    )


@pytest.mark.parametrize(
    'edit',
    [
        lambda lines: [lines[0] | {'text': 'another thing'}, *lines[1:]],
        lambda lines: [lines[0] | {'boxes': [[1, 2, 13, 14]]}, *lines[1:]],
        lambda lines: lines[::-1],
    ],
)
def test_digest_changes_with_records(records_path, edit):
    original_digest = compute_digest(records_path)
    records_path.write_text('\n'.join(map(json.dumps, edit(read_jsonl(records_path)))))
    assert compute_digest(records_path) != original_digest


@pytest.mark.parametrize('name', ['a.jpg', 'a.png', 'a.bmp'])
def test_digest_changes_with_image_pixels(tmp_path, name):
    (records_path := tmp_path / 'r.jsonl').write_text(
        json.dumps(dict(image=name, text='it', boxes=[]))
    )
    image = Image.effect_noise((300, 300), 60)
    image.save(tmp_path / name)
    original_digest = compute_digest(records_path)
    image.paste(0, (140, 140, 150, 150))
    image.save(tmp_path / name)
    assert compute_digest(records_path) != original_digest


def test_digest_changes_with_false_alarm_settings(records_path):
    settings = [(None, 2), ('swap', 2), ('swap', 3), (['swap', 'edit'], 2)]
    digests = {
        compute_digest(records_path, false_alarms=modes, false_alarm_ratio=ratio)
        for modes, ratio in settings
    }
    assert len(digests) == len(settings)
