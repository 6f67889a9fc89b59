from collections import Counter
from random import Random

import numpy as np
import pytest

from irvg_mm.generation.labeled_scene import LabeledScene, measure_colors
from irvg_mm.generation.negatives import generate_false_alarms, refute_predicate
from irvg_mm.generation.positives import (
    find_true_plurals,
    find_true_predicates,
    sample_plurals,
    sample_positives,
)
from irvg_mm.generation.predicates import Predicate
from irvg_mm.generation.templates import fill_template, get_templates
from irvg_mm.language import flip_expression
from irvg_mm.language.class_names import CategoryVocabulary
from irvg_mm.language.expression_index import normalize_text
from irvg_mm.language.lexicon import OPPOSITE_DIRECTIONS
from irvg_mm.records.coco import AnnotatedImage, Instance

VOCABULARY = CategoryVocabulary(
    ['dog', 'puppy', 'hot dog', 'cat', 'car', 'truck', 'person', 'cap', 'red cap']
)
LEFT, MIDDLE, RIGHT = (5, 40, 25, 70), (40, 40, 60, 70), (75, 40, 95, 70)
RED, BLUE = (0, 0, 220), (220, 0, 0)  # BGR


def make_scene(*objects, crowd=None, partly_labeled=()):
    instances = [Instance(name, box, is_crowd=name == crowd) for name, box in objects]
    return LabeledScene(
        AnnotatedImage('a.jpg', 100, 100, instances),
        (100, 100),
        VOCABULARY,
        frozenset(partly_labeled),
    )


def get_true_boxes(scene):
    return {predicate: obj.box for predicate, obj in find_true_predicates(scene)}


def measure_patch_colors(scene, *patches):
    """Set the colors of `scene` from a gray image with the (box, color) `patches`."""
    image = np.full((100, 100, 3), 128, np.uint8)
    for (x1, y1, x2, y2), color in patches:
        image[y1:y2, x1:x2] = color
    measure_colors(scene, image)
    return scene


def sample_scene(rng, flip=False):
    objects = []
    for _ in range(rng.randrange(6)):
        x, y, width, height = (rng.uniform(1, 50) for _ in range(4))
        x = 100 - x - width if flip else x
        objects.append((rng.choice(['dog', 'cat', 'car', 'person']), (x, y, x + width, y + height)))
    return make_scene(*objects)


def flip_predicate(predicate):
    is_horizontal = predicate.value in ('left', 'right')
    return (
        predicate._replace(value=OPPOSITE_DIRECTIONS[predicate.value])
        if is_horizontal
        else predicate
    )


def test_true_predicates_cover_row_of_three():
    assert get_true_boxes(make_scene(('dog', LEFT), ('dog', MIDDLE), ('dog', RIGHT))) == {
        Predicate('position', 'dog', 'left'): LEFT,
        Predicate('position', 'dog', 'middle'): MIDDLE,
        Predicate('position', 'dog', 'right'): RIGHT,
        Predicate('order', 'dog', 'left', rank=1): LEFT,
        Predicate('order', 'dog', 'left', rank=2): MIDDLE,
        Predicate('order', 'dog', 'right', rank=1): RIGHT,
        Predicate('order', 'dog', 'right', rank=2): MIDDLE,
    }


def test_true_predicates_exclude_overlaps_and_crowds():
    assert not get_true_boxes(make_scene(('dog', LEFT), ('dog', (7, 41, 28, 72))))
    crowd_scene = make_scene(('dog', LEFT), crowd='dog')
    assert not get_true_boxes(crowd_scene)
    assert refute_predicate(Predicate('position', 'dog', 'right'), crowd_scene) is None


def test_true_predicates_use_tiny_box_only_as_distractor():
    matches = get_true_boxes(make_scene(('dog', LEFT), ('dog', (90, 50, 92, 52))))
    assert set(matches.values()) == {LEFT}
    assert Predicate('name', 'dog') not in matches
    assert Predicate('size', 'dog', 'big') in matches


@pytest.mark.parametrize(
    ('name', 'other', 'is_unique'),
    [('dog', 'puppy', False), ('cap', 'red cap', False), ('dog', 'hot dog', True)],
)
def test_true_predicates_exclude_name_of_hyponym(name, other, is_unique):
    assert (
        Predicate('name', name) in get_true_boxes(make_scene((name, LEFT), (other, RIGHT)))
    ) == is_unique


def test_true_predicates_need_unique_anchor():
    matches = get_true_boxes(make_scene(('dog', LEFT), ('cat', MIDDLE), ('dog', RIGHT)))
    assert {predicate: box for predicate, box in matches.items() if predicate.anchor} == {
        Predicate('relation', 'dog', 'left', anchor='cat'): LEFT,
        Predicate('relation', 'dog', 'right', anchor='cat'): RIGHT,
    }


def test_measure_colors_finds_dominant_and_excluded_colors():
    dogs = ('dog', LEFT), ('dog', RIGHT)
    scene = measure_patch_colors(make_scene(*dogs), (LEFT, RED), (RIGHT, BLUE))
    assert get_true_boxes(scene)[Predicate('colour', 'dog', 'red')] == LEFT
    assert refute_predicate(Predicate('colour', 'dog', 'green'), scene) == 'attribute'
    assert refute_predicate(Predicate('colour', 'dog', 'orange'), scene) is None
    partly_red = measure_patch_colors(
        make_scene(*dogs), (LEFT, RED), (RIGHT, BLUE), ((75, 40, 85, 70), RED)
    )
    assert not any(predicate.family == 'colour' for predicate in get_true_boxes(partly_red))


def test_measure_colors_uses_upper_body_of_person():
    box = (30, 0, 70, 100)
    scene = measure_patch_colors(make_scene(('person', box)), (box, BLUE), ((30, 20, 70, 52), RED))
    assert [
        predicate.value for predicate in get_true_boxes(scene) if predicate.family == 'colour'
    ] == ['red']


@pytest.mark.parametrize(
    ('predicate', 'kind'),
    [
        (Predicate('name', 'person'), 'noun'),
        (Predicate('name', 'truck'), None),
        (Predicate('name', 'puppy'), None),
        (Predicate('position', 'car', 'right'), 'spatial'),
        (Predicate('position', 'dog', 'left'), None),
        (Predicate('order', 'dog', 'left', rank=3), 'spatial'),
        (Predicate('relation', 'dog', 'left', anchor='car'), 'spatial'),
        (Predicate('colour', 'dog', 'red'), None),
    ],
)
def test_refute_predicate_returns_kind(predicate, kind):
    scene = make_scene(('car', LEFT), ('dog', RIGHT), ('dog', (60, 0, 80, 30)))
    assert refute_predicate(predicate, scene) == kind


def test_partly_labeled_category_allows_only_outermost_predicate():
    edge_box = (0, 0, 20, 90)
    scene = make_scene(('dog', edge_box), ('dog', RIGHT), partly_labeled=['dog', 'truck'])
    assert get_true_boxes(scene) == {Predicate('order', 'dog', 'left', rank=1): edge_box}
    kinds = [refute_predicate(Predicate('name', name), scene) for name in ('truck', 'car', 'cat')]
    assert kinds == [None, None, 'noun']


def test_true_predicates_are_flip_equivariant_and_never_refuted():
    seen_predicates = set()
    for seed in range(300):
        scene = sample_scene(Random(seed))
        matches = get_true_boxes(scene)
        assert set(map(flip_predicate, matches)) == set(
            get_true_boxes(sample_scene(Random(seed), flip=True))
        )
        assert not any(refute_predicate(predicate, scene) for predicate in matches)
        seen_predicates.update(matches)
    for predicate in [
        *seen_predicates,
        Predicate('colour', 'person', 'red'),
        Predicate('colour', 'dog', 'red'),
    ]:
        for template in get_templates(predicate, predicate.category == 'person'):
            assert flip_expression(fill_template(template, predicate)) == fill_template(
                template, flip_predicate(predicate)
            )


def test_false_alarms_reuse_texts_of_positives():
    rng = Random(0)
    scenes = [sample_scene(rng) for _ in range(100)]
    positives = {scene: sample_positives(scene, 5, rng) for scene in scenes}
    false_alarms = generate_false_alarms(positives, 20, rng)

    def count_texts(by_scene):
        return Counter(
            expression.text.replace('right', 'left')
            for group in by_scene.values()
            for expression in group
        )

    assert count_texts(false_alarms) == count_texts(positives)
    assert max(map(len, positives.values())) == 5


def test_fill_template_selects_article():
    names = ('apple', 'skis', 'bus', 'bat (animal)')
    texts = [fill_template('a {noun}', Predicate('name', name)) for name in names]
    assert texts == ['an apple', 'the skis', 'a bus', 'a bat']


@pytest.mark.parametrize(
    ('present', 'other'), [('t-shirt', 'tshirt'), ('arrow', 'arrow left'), ('hat', 'left-hat')]
)
def test_refute_predicate_skips_overlapping_category_names(present, other):
    annotations = AnnotatedImage('a.jpg', 100, 100, [Instance(present, LEFT, is_crowd=False)])
    scene = LabeledScene(annotations, (100, 100), CategoryVocabulary([present, other, 'gong']))
    assert refute_predicate(Predicate('name', other), scene) is None
    assert refute_predicate(Predicate('name', 'gong'), scene) == 'noun'


def test_false_alarms_differ_from_positives_of_same_image():
    vocabulary, rng = CategoryVocabulary(['hat', 'lefthat']), Random(0)
    images = [
        AnnotatedImage(name, 100, 100, [Instance(name, LEFT, is_crowd=False)])
        for name in ('hat', 'lefthat')
    ]
    scenes = [LabeledScene(image, (100, 100), vocabulary) for image in images]
    for _ in range(30):
        positives = {scene: sample_positives(scene, 12, rng) for scene in scenes}
        for scene, false_alarms in generate_false_alarms(positives, 24, rng).items():
            true_texts = {normalize_text(positive.text) for positive in positives[scene]}
            assert false_alarms and true_texts.isdisjoint(
                normalize_text(negative.text) for negative in false_alarms
            )


def get_plural_boxes(scene):
    return {predicate: [obj.box for obj in group] for predicate, group in find_true_plurals(scene)}


def test_true_plurals_include_all_matching_boxes():
    above = (5, 0, 25, 38)
    dogs = make_scene(('dog', LEFT), ('dog', above), ('dog', RIGHT), ('car', MIDDLE))
    assert get_plural_boxes(
        measure_patch_colors(dogs, (LEFT, RED), (above, BLUE), (RIGHT, RED))
    ) == {
        predicate._replace(target_count=target_count): boxes
        for predicate, boxes in [
            (Predicate('name', 'dog'), [LEFT, above, RIGHT]),
            (Predicate('position', 'dog', 'left'), [LEFT, above]),
            (Predicate('colour', 'dog', 'red'), [LEFT, RIGHT]),
        ]
        for target_count in (0, len(boxes))
    }


@pytest.mark.parametrize(
    ('others', 'options'),
    [
        ([], dict(crowd='dog')),
        ([], dict(partly_labeled=['dog'])),
        ([('dog', (50, 5, 52, 7))], {}),
        ([('puppy', MIDDLE)], {}),
        ([('dog', (left, 0, left + 15, 20)) for left in range(0, 100, 20)], {}),
    ],
)
def test_true_plurals_need_reliable_count(others, options):
    assert not get_plural_boxes(make_scene(('dog', LEFT), ('dog', RIGHT), *others, **options))


@pytest.mark.parametrize(
    ('predicate', 'kind'),
    [
        (Predicate('name', 'car', target_count=2), 'count'),
        (Predicate('name', 'car', target_count=0), None),
        (Predicate('name', 'person', target_count=0), 'noun'),
        (Predicate('name', 'dog', target_count=2), None),
        (Predicate('name', 'dog', target_count=4), 'count'),
        (Predicate('position', 'car', 'right', target_count=0), 'spatial'),
        (Predicate('position', 'dog', 'left', target_count=2), None),
    ],
)
def test_refute_predicate_skips_ambiguous_plural(predicate, kind):
    dogs = [('dog', (75, top, 95, top + 20)) for top in (0, 30, 60)]
    assert refute_predicate(predicate, make_scene(('car', LEFT), *dogs)) == kind


def test_plurals_are_flippable_and_reused_as_false_alarms():
    rng = Random(0)
    positives = {
        scene: sample_plurals(scene, 4, rng) for scene in (sample_scene(rng) for _ in range(200))
    }
    for scene, matches in positives.items():
        for positive in matches:
            assert refute_predicate(positive.predicate, scene) is None
            assert flip_expression(positive.text) == fill_template(
                positive.template, flip_predicate(positive.predicate)
            )
    true_texts, false_texts = (
        Counter(
            expression.text.replace('right', 'left')
            for group in by_scene.values()
            for expression in group
        )
        for by_scene in (positives, generate_false_alarms(positives, 8, rng))
    )
    assert true_texts == false_texts
    assert {'every person', 'both people', 'all the dogs', 'the two cats'} <= set(true_texts)


def test_plural_text_is_unambiguous():
    predicate = Predicate('name', 'sheep', target_count=0)
    assert 'the sheep' not in {
        fill_template(template, predicate) for template in get_templates(predicate)
    }
    assert 'dog' not in CategoryVocabulary(['dog', 'dogs']).countable


def test_singleton_plural_is_sampled_and_never_refuted():
    rng, scene = Random(0), make_scene(('dog', LEFT))
    sampled = [positive for _ in range(300) for positive in sample_plurals(scene, 4, rng)]
    assert 15 < sum(positive.text in ('every dog', 'each dog') for positive in sampled) < 45
    for positive in sampled:
        assert positive.text.split()[0] in ('every', 'each')
        assert [obj.box for obj in positive.objects] == [LEFT]
        assert (
            positive.predicate.record_family == 'plural'
            and refute_predicate(positive.predicate, scene) is None
        )


def test_vertical_extremes_use_superlative_templates():
    high, low = (40, 5, 60, 25), (42, 70, 62, 95)
    matches = get_true_boxes(make_scene(('dog', high), ('dog', low)))
    boxes_by_text = {
        fill_template(template, predicate): box
        for predicate, box in matches.items()
        for template in get_templates(predicate)
    }
    assert boxes_by_text['the topmost dog'] == boxes_by_text['the highest dog'] == high
    assert boxes_by_text['the lowest dog'] == low
