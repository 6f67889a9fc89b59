"""Records are checked against a reference parser that uses only the pixels and the text."""

import os
import re
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import cv2
import numpy as np
import pytest

from irvg_mm.errors import InputError
from irvg_mm.generation.shape_expressions import generate_plural_records, generate_scene_records
from irvg_mm.generation.shape_scenes import SCENE_SIZE, render_scene
from irvg_mm.language import flip_expression

# Which of the blue, green and red channels are bright.
COLORS = {
    (0, 0, 1): 'red',
    (0, 1, 0): 'green',
    (1, 0, 0): 'blue',
    (0, 1, 1): 'yellow',
    (1, 0, 1): 'purple',
    (1, 1, 1): 'white',
}
# Just inside the generator's margin of 10 pixels, on either side of a boundary.
TOLERANCES = (-9, 9)
UNIT_VECTORS = {
    'left': (-1, 0),
    'right': (1, 0),
    'top': (0, -1),
    'above': (0, -1),
    'bottom': (0, 1),
    'below': (0, 1),
}
EDITED_WORDS = {
    'noun': {'circle', 'square', 'triangle'},
    'attribute': {'small', 'large', *COLORS.values()},
    'spatial': set(UNIT_VECTORS),
    'fine-grained': {'with', 'without'},
}


class Blob(NamedTuple):
    box: tuple[int, int, int, int]
    words: set[str]

    def project(self, direction):
        center = np.add(self.box[:2], self.box[2:]) / 2
        return (center - SCENE_SIZE / 2) @ UNIT_VECTORS[direction]


def detect_blobs(image):
    """Return the connected components of `image`, each with the words that describe it."""
    dots = image.max(axis=2) == 0
    count, labels, stats, _ = cv2.connectedComponentsWithStats(
        ((image.max(axis=2) > 100) | dots).astype(np.uint8)
    )
    blobs = []
    for label in range(1, count):
        x, y, width, height, area = stats[label].tolist()
        fill_ratio = area / (width * height)
        words = {
            'square' if fill_ratio == 1 else 'circle' if fill_ratio > 0.7 else 'triangle',
            COLORS[tuple(image[labels == label].max(axis=0) > 150)],
            'small' if width < 25 else 'large',
            'with' if dots[labels == label].any() else 'without',
        }
        blobs.append(Blob((x, y, x + width, y + height), words))
    return blobs


def resolve_text(text, blobs, tolerance):
    """Return the `blobs` that match `text`. A negative pixel `tolerance` is a required margin."""
    if match := re.fullmatch(r'(.+) (left|right|above|below)(?: of)? (the .+)', text):
        subject, direction, anchor = match.groups()
        anchors = resolve_text(anchor, blobs, tolerance)
        return [
            blob
            for blob in resolve_text(subject, blobs, tolerance)
            if any(
                blob != other and blob.project(direction) > other.project(direction) - tolerance
                for other in anchors
            )
        ]
    if match := re.fullmatch(r'(.+) (?:on|at) the (\w+)', text):
        return [
            blob
            for blob in resolve_text(match[1], blobs, tolerance)
            if blob.project(match[2]) > -tolerance
        ]
    if match := re.fullmatch(r'the (\w+)most (.+)', text):
        candidates = resolve_text(match[2], blobs, tolerance)
        return [
            blob
            for blob in candidates
            if all(
                blob == other or blob.project(match[1]) > other.project(match[1]) - tolerance
                for other in candidates
            )
        ]
    return [blob for blob in blobs if set(text.split()) - {'the', 'a', 'dot'} <= blob.words]


def swap_directions(text):
    return re.sub('left|right', lambda word: 'left' if word[0] == 'right' else 'right', text)


@pytest.fixture(scope='module')
def scenes():
    return [
        generate_scene_records('train', index, targets=4, false_alarms=4) for index in range(400)
    ]


@pytest.fixture(scope='module')
def records(scenes):
    return [record for scene in scenes for record in scene]


@pytest.mark.parametrize('flip', [False, True])
def test_scene_records_match_reference_parser(scenes, flip):
    for scene in scenes:
        image = render_scene(scene[0].image)
        blobs = detect_blobs(image[:, ::-1] if flip else image)
        assert len(blobs) == 4
        for record in scene:
            text, boxes = record.text, list(record.boxes)
            if flip:
                text = swap_directions(text)
                boxes = [(SCENE_SIZE - x2, y1, SCENE_SIZE - x1, y2) for x1, y1, x2, y2 in boxes]
            for tolerance in TOLERANCES:
                assert [blob.box for blob in resolve_text(text, blobs, tolerance)] == boxes, record


def test_scene_false_alarm_is_one_edit_from_true_expression(scenes):
    for scene in scenes:
        blobs = detect_blobs(render_scene(scene[0].image))
        for record in scene[4:]:
            source = record.extra['source_text']
            assert len(resolve_text(source, blobs, 0)) == 1
            if record.kind != 'swap':
                words = [
                    re.sub('on the|at the| of', '', text).split() for text in (source, record.text)
                ]
                [edit] = [{old, new} for old, new in zip(*words, strict=True) if old != new]
                assert edit <= EDITED_WORDS[record.kind]


def test_scene_records_cover_all_families_and_kinds(records):
    targets = [record for record in records if record.boxes]
    families = Counter(record.extra['family'] for record in targets)
    assert set(families) == {'colour', 'shape', 'size', 'position', 'relation', 'dot'}
    assert min(families.values()) > 0.05 * len(targets)
    num_spatial = sum(
        record.extra['family'] == 'relation' or 'most' in record.text for record in targets
    )
    assert 0.18 < num_spatial / len(targets) < 0.3
    kinds = Counter(record.kind for record in records if not record.boxes)
    assert set(kinds) == {*EDITED_WORDS, 'swap'}
    assert min(kinds.values()) > 0.15 * kinds.total()


def test_scene_words_do_not_predict_label(records, scene_vocabulary):
    counts = np.array(
        [[record.text.split().count(word) for word in scene_vocabulary] for record in records]
    )
    labels = np.array([1 if record.boxes else -1 for record in records])
    half = len(records) // 2
    weights = np.linalg.lstsq(counts[:half], labels[:half])[0]
    assert np.mean(np.sign(counts[half:] @ weights) == labels[half:]) < 0.55


def test_tiny_config_vocabulary_equals_generated_words(records, scene_vocabulary):
    assert list(scene_vocabulary) == sorted(
        {word for record in records for word in record.text.split()}
    )


@pytest.mark.parametrize(('targets', 'false_alarms'), [(0, 0), (1, 0), (0, 3), (60, 60)])
def test_scene_record_counts_are_exact(targets, false_alarms):
    scene = generate_scene_records('test', 12, targets=targets, false_alarms=false_alarms)
    assert [len(record.boxes) for record in scene] == [1] * targets + [0] * false_alarms
    assert all(
        (record.image, record.width, record.height) == ('test/000012.png', 96, 96)
        for record in scene
    )


def test_splits_share_no_scene():
    names = [f'{split}/{index:06d}.png' for split in ('train', 'test') for index in range(200)]
    assert len({render_scene(name).tobytes() for name in names}) == len(names)


def test_scene_is_deterministic_across_processes():
    script = """
from irvg_mm.generation.shape_expressions import generate_scene_records
from irvg_mm.generation.shape_scenes import render_scene
print(generate_scene_records('val', 7, targets=4, false_alarms=4))
print(render_scene('val/000007.png').tolist())
"""
    environment = {**os.environ, 'PYTHONHASHSEED': '123'}
    output = subprocess.check_output([sys.executable, '-c', script], env=environment, text=True)
    image = render_scene('val/000007.png')
    assert (image.shape, image.dtype) == ((96, 96, 3), np.uint8)
    expected = [generate_scene_records('val', 7, targets=4, false_alarms=4), image.tolist()]
    assert output.splitlines() == [str(value) for value in expected]


def test_scene_seeds_are_stable():
    """Resuming a run needs the data of the version that started it."""
    records = generate_scene_records('val', 7, targets=2, false_alarms=2)
    records += generate_plural_records('val', 7, targets=1, false_alarms=1)
    assert [record.text for record in records] == [
        'the yellow triangle',
        'the circle',
        'the square',
        'the yellow circle',
        'each large triangle',
        'each large square',
    ]
    assert render_scene('val/000007.png')[0, 0].tolist() == [34, 40, 30]


def test_render_scene_rejects_other_image_name():
    with pytest.raises(InputError, match=r'images/1\.jpg: not the name of a generated scene'):
        render_scene('images/1.jpg')


@pytest.fixture(scope='module')
def plurals():
    return [
        generate_plural_records('train', index, targets=3, false_alarms=3) for index in range(400)
    ]


@pytest.mark.parametrize('flip', [False, True])
def test_plural_records_match_reference_parser(plurals, flip):
    counts = {'both': 2, 'two': 2, 'three': 3, 'four': 4}
    for scene in filter(None, plurals):
        image = render_scene(scene[0].image)
        blobs = detect_blobs(image[:, ::-1] if flip else image)
        for record in scene:
            text, boxes = record.text, set(record.boxes)
            if flip:
                text = flip_expression(text)
                boxes = {(SCENE_SIZE - x2, y1, SCENE_SIZE - x1, y2) for x1, y1, x2, y2 in boxes}
            count = sum(counts.get(word, 0) for word in text.split())
            singular_text = re.sub(
                rf'^((all|the|every|each|{"|".join(counts)}) )+|(?<=e)s\b', '', text
            )
            for tolerance in TOLERANCES:
                matched_boxes = {blob.box for blob in resolve_text(singular_text, blobs, tolerance)}
                if boxes:
                    assert matched_boxes == boxes and len(boxes) > 1 and count in (0, len(boxes)), (
                        record
                    )
                else:
                    assert len(matched_boxes) < max(count, 1), record


def test_plural_records_share_patterns_with_false_alarms(plurals):
    records = [record for scene in plurals for record in scene]
    assert {record.extra['family'] for record in records} == {'plural'}
    true_counts, false_counts = (
        Counter(
            (record.text.split()[0], len(record.text.split()))
            for record in records
            if bool(record.boxes) == has_target
        )
        for has_target in (True, False)
    )
    assert true_counts == false_counts
