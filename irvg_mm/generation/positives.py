"""Sample expressions that identify one object or a group of a labeled scene by a clear margin.

Lengths are fractions of the image's width or height, and areas are fractions of its area.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from random import Random
from typing import NamedTuple

from irvg_mm.generation.labeled_scene import MIDDLE_MAX_X_OFFSET, LabeledObject, LabeledScene
from irvg_mm.generation.predicates import Predicate, resolve_extreme
from irvg_mm.generation.templates import fill_template, get_templates
from irvg_mm.language.class_names import can_modify
from irvg_mm.language.lexicon import DIRECTIONS, DISTRIBUTIVE_QUANTIFIERS, HORIZONTAL_DIRECTIONS

_MAX_RANK = 4
_MAX_ANCHORS = 4
#: With a single template, an image of one object would yield very few expressions.
_TEMPLATES_PER_PREDICATE = 2
#: The cost of describing an object again, relative to that of using a family again.
_OBJECT_REUSE_COST = 2
#: Single objects are far more frequent than groups, so their plurals are subsampled.
_SINGLETON_PLURAL_PROBABILITY = 0.1

#: For "the left dog", the centers of the target and of the next dog, from that border.
_POSITION_MAX_CENTER, _POSITION_MIN_NEXT_CENTER = 0.45, 0.42
_EXTREME_MAX_CENTER = 0.4
#: For "the middle dog", every other dog's horizontal offset from the image center.
_MIDDLE_MIN_OFFSET = 0.2
_SIZE_MIN_AREA_RATIO = 2.2
_LARGEST_MIN_AREA = 0.03
_UNTRUNCATED_MIN_MARGIN = 0.01
#: People count along a row of similar objects, and skip those in the background.
_ROW_MAX_AREA_RATIO, _ROW_MIN_AREA, _ROW_MIN_ALIGNMENT = 4, 0.015, 0.4
#: With incomplete labels, the areas of the largest object and of any other.
_DOMINANT_MIN_AREA, _DOMINANT_MAX_OTHER_AREA = 0.6, 0.25
#: With incomplete labels, the edges and the height of the outermost object.
_OUTERMOST_MAX_START, _OUTERMOST_MAX_END, _OUTERMOST_MIN_HEIGHT = 0.02, 0.35, 0.6

_Matches = Iterator[tuple[Predicate, LabeledObject]]


class Positive(NamedTuple):
    """A true expression: a `predicate`, its `template` and its target `objects`."""

    predicate: Predicate
    template: str
    objects: tuple[LabeledObject, ...]

    @property
    def text(self) -> str:
        """The filled template."""
        return fill_template(self.template, self.predicate)


def sample_positives(scene: LabeledScene, max_count: int, rng: Random) -> list[Positive]:
    """Sample up to `max_count` singulars of `scene`, balanced over objects and families."""
    candidates = [
        (template_index, Positive(predicate, template, (obj,)))
        for predicate, obj in find_true_predicates(scene)
        for template_index, template in enumerate(_sample_templates(scene, predicate, rng))
    ]
    # Two templates can give the same text, since "a skis" is corrected to "the skis".
    candidates = list({positive.text: (index, positive) for index, positive in candidates}.values())
    rng.shuffle(candidates)
    candidates.sort(key=itemgetter(0))
    # Round-robin over (object, family) pairs, with a penalty for reusing an object or a family.
    pair_counts: Counter[tuple[tuple[LabeledObject, ...], str]] = Counter()
    rounds = []
    for _, positive in candidates:
        pair = positive.objects, positive.predicate.family
        pair_counts[pair] += 1
        rounds.append((pair_counts[pair], positive))
    use_counts: Counter[tuple[LabeledObject, ...] | str] = Counter()
    costs = []
    for round_number, positive in sorted(rounds, key=itemgetter(0)):
        objects, family = positive.objects, positive.predicate.family
        object_cost = _OBJECT_REUSE_COST * (round_number + use_counts[objects])
        costs.append((object_cost + use_counts[family], positive))
        use_counts.update((objects, family))
    return [positive for _, positive in heapq.nsmallest(max_count, costs, key=itemgetter(0))]


def sample_plurals(scene: LabeledScene, max_count: int, rng: Random) -> list[Positive]:
    """Sample up to `max_count` plural expressions of `scene`, balanced over predicates."""
    candidates = [
        (template_index, Positive(predicate, template, group))
        for predicate, group in find_true_plurals(scene)
        for template_index, template in enumerate(_sample_templates(scene, predicate, rng))
    ]
    # Without these, a model learns that "every dog" is absent where there is one dog.
    for predicate in _propose_plural_predicates(scene):
        if rng.random() < _SINGLETON_PLURAL_PROBABILITY:
            resolution = scene.resolve(predicate)
            if resolution.target and resolution.num_candidates == 1:
                templates = [
                    template
                    for template in _get_scene_templates(scene, predicate)
                    if template.startswith(DISTRIBUTIVE_QUANTIFIERS)
                ]
                template = rng.choice(templates)
                candidates.append((0, Positive(predicate, template, (resolution.target,))))
    candidates.sort(key=lambda candidate: (candidate[0], rng.random()))
    return [positive for _, positive in candidates[:max_count]]


def sample_category_plurals(scene: LabeledScene, max_count: int, rng: Random) -> list[Positive]:
    """Sample up to `max_count` fallbacks such as "every fish", which need no margins."""
    categories = [
        name for name in filter(scene.is_exhaustive, scene.objects) if not scene.is_ambiguous(name)
    ]
    return [
        Positive(
            Predicate('name', category, target_count=0),
            'every {noun}' if category in scene.vocabulary.countable else 'all the {name}',
            tuple(scene.objects[category]),
        )
        for category in rng.sample(categories, min(max_count, len(categories)))
    ]


def find_true_predicates(scene: LabeledScene) -> _Matches:
    """Yield every predicate that identifies one salient object of `scene`, with that object."""
    unique_objects = filter(None, map(scene.get_unique_object, scene.objects))
    salient_objects = (obj for obj in unique_objects if obj.is_salient)
    anchors = heapq.nlargest(_MAX_ANCHORS, salient_objects, key=attrgetter('area'))
    for category, objects in scene.objects.items():
        if scene.is_ambiguous(category):
            continue
        if not scene.is_exhaustive(category):
            matches = [*_match_partly_labeled(objects)]
        else:
            is_unique = len(objects) == 1
            matches = [] if is_unique else [*_match_positions(objects), *_match_sizes(objects)]
            predicates = _propose_predicates(objects, (*DIRECTIONS, 'middle') if is_unique else ())
            predicates += [
                Predicate('relation', category, relation, anchor=anchor.category)
                for anchor in anchors
                if anchor.category != category
                and anchor.category not in scene.vocabulary.confusables[category]
                for relation in (*DIRECTIONS, 'near')
            ]
            for predicate in predicates:
                if target := scene.resolve(predicate).target:
                    matches.append((predicate, target))
        for predicate, obj in matches:
            if obj.is_salient and can_modify(predicate.value, category):
                yield predicate, obj


def find_true_plurals(scene: LabeledScene) -> Iterator[tuple[Predicate, tuple[LabeledObject, ...]]]:
    """Yield every true plural predicate of `scene`, with and without a count, and its targets."""
    for predicate in _propose_plural_predicates(scene):
        if group := tuple(scene.resolve(predicate).group):
            yield predicate, group
            yield predicate._replace(target_count=len(group)), group


def _get_scene_templates(scene: LabeledScene, predicate: Predicate) -> tuple[str, ...]:
    return get_templates(predicate, scene.vocabulary.coco_names[predicate.category] == 'person')


def _sample_templates(scene: LabeledScene, predicate: Predicate, rng: Random) -> list[str]:
    return rng.sample(_get_scene_templates(scene, predicate), _TEMPLATES_PER_PREDICATE)


def _propose_predicates(
    objects: list[LabeledObject], positions: tuple[str, ...]
) -> list[Predicate]:
    category, colors = objects[0].category, dict.fromkeys(obj.color for obj in objects)
    return [
        Predicate('name', category),
        *(Predicate('position', category, position) for position in positions),
        *(Predicate('colour', category, color) for color in colors if color),
    ]


def _propose_plural_predicates(scene: LabeledScene) -> Iterator[Predicate]:
    for category, objects in scene.objects.items():
        if category in scene.vocabulary.countable and scene.has_reliable_count(category):
            for predicate in _propose_predicates(objects, DIRECTIONS):
                if can_modify(predicate.value, category):
                    yield predicate._replace(target_count=0)


def _match_positions(objects: list[LabeledObject]) -> _Matches:
    """Yield the position and order predicates among two or more `objects` of one category."""
    category = objects[0].category
    for direction in DIRECTIONS:
        row = heapq.nsmallest(_MAX_RANK + 1, objects, key=lambda obj: obj.get_center(direction))
        if not resolve_extreme(row, direction).target:
            continue
        first, second = row[:2]
        is_horizontal = direction in HORIZONTAL_DIRECTIONS
        if (
            first.get_center(direction) < _POSITION_MAX_CENTER
            and second.get_center(direction) > _POSITION_MIN_NEXT_CENTER
            and (is_horizontal or first.is_beyond(second, direction))
        ):
            yield Predicate('position', category, direction), first
        if first.get_center(direction) < _EXTREME_MAX_CENTER:
            yield Predicate('order', category, direction, rank=1), first
        if is_horizontal:
            yield from _match_ordinals(row, direction)
    central = [obj for obj in objects if abs(obj.get_center('left') - 0.5) < _MIDDLE_MIN_OFFSET]
    if len(central) == 1 and abs(central[0].get_center('left') - 0.5) < MIDDLE_MAX_X_OFFSET:
        num_left = sum(obj.get_center('left') < 0.5 - _MIDDLE_MIN_OFFSET for obj in objects)
        if 0 < num_left < len(objects) - 1:
            yield Predicate('position', category, 'middle'), central[0]


def _match_ordinals(row: list[LabeledObject], direction: str) -> _Matches:
    """Yield "second", "third" and so on for the inner objects of the sorted `row`."""
    for rank in range(2, len(row)):
        previous, obj, following = row[rank - 2 : rank + 1]
        if not (
            previous.area / _ROW_MAX_AREA_RATIO < obj.area < previous.area * _ROW_MAX_AREA_RATIO
            and obj.area > _ROW_MIN_AREA
            and previous.compute_overlap(obj, 'top') > _ROW_MIN_ALIGNMENT
            and obj.precedes(following, direction)
        ):
            return
        yield Predicate('order', obj.category, direction, rank), obj


def _match_sizes(objects: list[LabeledObject]) -> _Matches:
    largest, second = heapq.nlargest(2, objects, key=attrgetter('area'))
    if largest.area > _SIZE_MIN_AREA_RATIO * second.area and largest.area > _LARGEST_MIN_AREA:
        yield Predicate('size', largest.category, 'big'), largest
    smallest, second = heapq.nsmallest(2, objects, key=attrgetter('area'))
    # A box that the image border truncates can belong to the largest object.
    border_distance = min(smallest.get_span(direction)[0] for direction in DIRECTIONS)
    is_truncated = border_distance <= _UNTRUNCATED_MIN_MARGIN
    if second.area > _SIZE_MIN_AREA_RATIO * smallest.area and not is_truncated:
        yield Predicate('size', smallest.category, 'small'), smallest


def _match_partly_labeled(objects: list[LabeledObject]) -> _Matches:
    """Yield the predicates that no unannotated instance could also satisfy."""
    large = [obj for obj in objects if obj.area > _DOMINANT_MAX_OTHER_AREA]
    if len(large) == 1 and large[0].area > _DOMINANT_MIN_AREA:
        yield Predicate('size', large[0].category, 'big'), large[0]
    for direction in HORIZONTAL_DIRECTIONS:
        first, *others = heapq.nsmallest(2, objects, key=lambda obj: obj.get_center(direction))
        (start, end), (top, bottom) = first.get_span(direction), first.get_span('top')
        if (
            start < _OUTERMOST_MAX_START
            and end < _OUTERMOST_MAX_END
            and bottom - top > _OUTERMOST_MIN_HEIGHT
            and all(first.precedes(other, direction) for other in others)
        ):
            yield Predicate('order', first.category, direction, rank=1), first
