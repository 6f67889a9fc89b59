"""True expressions and false alarms for synthetic scenes, seeded by the scene's name.

Changing a seed string or the order of random calls changes the data, which breaks exact resuming.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, product
from typing import NamedTuple

from irvg_mm.generation.predicates import (
    Resolution,
    resolve_all,
    resolve_extreme,
    resolve_position,
    resolve_relation,
)
from irvg_mm.generation.shape_scenes import (
    COLORS,
    SCENE_SIZE,
    SHAPES,
    SIZES,
    Layout,
    ShapeObject,
    format_scene_name,
    get_scene_layout,
    sample_layout,
)
from irvg_mm.generation.templates import get_quantifiers, inflect_noun
from irvg_mm.language.lexicon import DIRECTIONS, OPPOSITE_DIRECTIONS
from irvg_mm.records import Record

_POSITION_PHRASES = {
    'left': 'on the left',
    'right': 'on the right',
    'top': 'at the top',
    'bottom': 'at the bottom',
}
_RELATION_PHRASES = {'left': 'left of', 'right': 'right of', 'top': 'above', 'bottom': 'below'}
_EXTREME_PHRASES = {direction: f'{direction}most' for direction in DIRECTIONS}
_DOT_PHRASES = {True: 'with a dot', False: 'without a dot'}


class _Description(NamedTuple):
    """The meaning of an expression. A field that is None is unspecified.

    At most one of the directions `position` (in the image), `extreme` (among matching objects)
    and `relation` (to `anchor`) is set. A `target_count` of 0 means all matching objects.
    """

    shape: str
    color: str | None = None
    size: str | None = None
    has_dot: bool | None = None
    position: str | None = None
    extreme: str | None = None
    relation: str | None = None
    anchor: '_Description | None' = None
    target_count: int = 1

    def format_text(self, quantifier: str = 'the') -> str:
        shape, color, size, has_dot, position, extreme, relation, anchor, target_count = self
        phrases = (
            quantifier,
            extreme and _EXTREME_PHRASES[extreme],
            size,
            color,
            shape if target_count == 1 else inflect_noun(shape, quantifier),
            None if has_dot is None else _DOT_PHRASES[has_dot],
            position and _POSITION_PHRASES[position],
            f'{_RELATION_PHRASES[relation]} {anchor.format_text()}' if relation and anchor else '',
        )
        return ' '.join(filter(None, phrases))

    def resolve(self, layout: Layout) -> Resolution[ShapeObject]:
        shape, color, size, has_dot, position, extreme, relation, anchor, target_count = self
        objects = [
            obj
            for obj in layout
            if obj.shape == shape
            and color in (None, obj.color)
            and size in (None, obj.size)
            and has_dot in (None, obj.has_dot)
        ]
        if objects and position:
            return resolve_position(objects, position, target_count)
        if objects and extreme:
            return resolve_extreme(objects, extreme)
        if objects and relation and anchor:
            return resolve_relation(objects, relation, anchor.resolve(layout).clear_matches)
        return resolve_all(objects)


class _Pattern(NamedTuple):
    """The `fields` that a sentence specifies besides the shape, and its sampling weights."""

    family: str
    fields: tuple[str, ...]
    positive_weight: float
    negative_weights: dict[str, float]  # by kind of false alarm


# A longer sentence is more often false, so the pattern is sampled before its words. Not every
# scene allows every pattern. The weights compensate, so that each pattern is equally frequent
# among positives and false alarms, and the five kinds are about equally frequent.
_PATTERNS = (
    _Pattern('shape', (), 11, {'noun': 26, 'swap': 26}),
    _Pattern('colour', ('color',), 19, {'noun': 4, 'attribute': 9, 'swap': 5}),
    _Pattern('size', ('size',), 7, {'noun': 1.5, 'attribute': 4.5, 'swap': 2.5}),
    _Pattern('size', ('size', 'color'), 7, {'noun': 1.5, 'attribute': 3, 'swap': 2.5}),
    _Pattern('dot', ('has_dot',), 10, {'fine-grained': 12, 'noun': 0.5, 'swap': 0.5}),
    _Pattern('dot', ('color', 'has_dot'), 9, {'fine-grained': 8, 'attribute': 0.5, 'swap': 0.5}),
    _Pattern('position', ('position',), 10, {'spatial': 10, 'noun': 1, 'swap': 1}),
    _Pattern('position', ('color', 'position'), 4, {'spatial': 3, 'attribute': 0.5, 'swap': 0.5}),
    _Pattern('position', ('extreme',), 8, {'noun': 12, 'swap': 8}),
    _Pattern('relation', ('relation',), 14, {'spatial': 8, 'noun': 1, 'attribute': 2, 'swap': 2}),
)
_POSITIVE_CUM_WEIGHTS = list(accumulate(pattern.positive_weight for pattern in _PATTERNS))
_NEGATIVE_PATTERNS = [(pattern, kind) for pattern in _PATTERNS for kind in pattern.negative_weights]
_NEGATIVE_CUM_WEIGHTS = list(
    accumulate(pattern.negative_weights[kind] for pattern, kind in _NEGATIVE_PATTERNS)
)
_MAX_UNIQUE_TEXT_ATTEMPTS = 10
_EDIT_SIZE_PROBABILITY = 0.5  # if the color could be edited instead

#: Sampling weights by the fields of a plural. Few scenes have two equal shapes of one color.
_PLURAL_WEIGHTS = {
    (): 2,
    ('color',): 8,
    ('size',): 2,
    ('size', 'color'): 3,
    ('has_dot',): 1,
    ('position',): 2,
}
#: The weight factor of a plural that excludes another object of its shape.
_SUBSET_WEIGHT = 3
#: For each field of a plural, the kind of false alarm that changing it gives, and its values.
_PLURAL_EDITS = {
    'shape': ('noun', SHAPES),
    'color': ('attribute', COLORS),
    'size': ('attribute', SIZES),
    'has_dot': ('fine-grained', (True, False)),
    'position': ('spatial', DIRECTIONS),
}


def generate_scene_records(
    split: str, index: int, *, targets: int, false_alarms: int, only_swaps: bool = False
) -> list[Record]:
    """Generate the singular expressions of a scene. Texts repeat only if it has too few.

    Args:
        split: The name of the scene's split.
        index: The scene's index in the split.
        targets: The number of true expressions.
        false_alarms: The number of false alarms.
        only_swaps: Take every false alarm from another scene, and none from a one-word edit.

    Returns:
        The true expressions, then the false alarms. `extra` has the `family` and the `category`
        (the shape), and for a false alarm the true `source_text` that it replaces.
    """
    image = format_scene_name(split, index)
    layout, rng = get_scene_layout(image), random.Random(f'text of {image}')
    return [
        *_collect_records(targets, lambda: _sample_positive(image, layout, rng)),
        *_collect_records(false_alarms, lambda: _sample_negative(image, layout, rng, only_swaps)),
    ]


def generate_plural_records(
    split: str, index: int, *, targets: int, false_alarms: int
) -> list[Record]:
    """Generate up to `targets` plurals, then up to `false_alarms`, for scene `index` of `split`.

    A plural is used only if it has a false alarm of the same pattern, so patterns leak no label.
    """
    image = format_scene_name(split, index)
    pairs = list(islice(_iter_plural_pairs(image), max(targets, false_alarms)))
    return [pair[0] for pair in pairs[:targets]] + [pair[1] for pair in pairs[:false_alarms]]


def _collect_records(count: int, sample_record: Callable[[], Record | None]) -> Iterator[Record]:
    used_texts: set[str] = set()
    for _ in range(count):
        record, attempts = sample_record(), 1
        while record is None or (
            record.text in used_texts and attempts < _MAX_UNIQUE_TEXT_ATTEMPTS
        ):
            record, attempts = sample_record(), attempts + 1
        used_texts.add(record.text)
        yield record


def _sample_positive(image: str, layout: Layout, rng: random.Random) -> Record | None:
    [pattern] = rng.choices(_PATTERNS, cum_weights=_POSITIVE_CUM_WEIGHTS)
    for description, obj in _iter_true_descriptions(pattern, layout, rng):
        text, extra = description.format_text(), {'family': pattern.family, 'category': obj.shape}
        return Record(image, text, (obj.box,), SCENE_SIZE, SCENE_SIZE, extra=extra)
    return None


def _sample_negative(
    image: str, layout: Layout, rng: random.Random, only_swaps: bool
) -> Record | None:
    if only_swaps:
        [pattern], kind = rng.choices(_PATTERNS, cum_weights=_POSITIVE_CUM_WEIGHTS), 'swap'
    else:
        [(pattern, kind)] = rng.choices(_NEGATIVE_PATTERNS, cum_weights=_NEGATIVE_CUM_WEIGHTS)
    other_layout = sample_layout(rng) if kind == 'swap' else ()
    for source, _ in _iter_true_descriptions(pattern, layout, rng):
        swaps = (swap for swap, _ in _iter_true_descriptions(pattern, other_layout, rng))
        for candidate in swaps if other_layout else _propose_edits(source, kind, rng):
            if candidate.resolve(layout).refutes():
                extra = {'family': pattern.family, 'category': candidate.shape}
                extra['source_text'] = source.format_text()
                text = candidate.format_text()
                return Record(image, text, (), SCENE_SIZE, SCENE_SIZE, kind, extra)
    return None


def _iter_true_descriptions(
    pattern: _Pattern, layout: Layout, rng: random.Random
) -> Iterator[tuple[_Description, ShapeObject]]:
    """Lazily yield each description of `pattern` that identifies one object, with that object."""
    for obj in _rotate_randomly(layout, rng):
        for description in _propose_descriptions(pattern, obj, layout, rng):
            if description.resolve(layout).target is obj:
                yield description, obj


def _get_appearance(
    obj: ShapeObject, fields: tuple[str, ...]
) -> tuple[str, str | None, str | None, bool | None]:
    """Return the leading `_Description` fields of `obj`, with None for those not in `fields`."""
    return (
        obj.shape,
        obj.color if 'color' in fields else None,
        obj.size if 'size' in fields else None,
        obj.has_dot if 'has_dot' in fields else None,
    )


def _propose_descriptions(
    pattern: _Pattern, obj: ShapeObject, layout: Layout, rng: random.Random
) -> Iterator[_Description]:
    """Yield descriptions with the true appearance of `obj` and every possible direction."""
    appearance = _get_appearance(obj, pattern.fields)
    if 'position' in pattern.fields:
        for direction in _rotate_randomly(DIRECTIONS, rng):
            yield _Description(*appearance, position=direction)
    elif 'extreme' in pattern.fields:
        for direction in _rotate_randomly(DIRECTIONS, rng):
            yield _Description(*appearance, extreme=direction)
    elif 'relation' in pattern.fields:
        for other, direction in product(_rotate_randomly(layout, rng), DIRECTIONS):
            if other is not obj:
                anchor = _Description(other.shape, other.color)
                yield _Description(*appearance, relation=direction, anchor=anchor)
    else:
        yield _Description(*appearance)


def _propose_edits(source: _Description, kind: str, rng: random.Random) -> Iterator[_Description]:
    """Yield `source` with one word of `kind` resampled. The results can still be true."""
    if kind == 'noun':
        yield from (source._replace(shape=shape) for shape in _rotate_randomly(SHAPES, rng))
    elif kind == 'fine-grained':
        yield source._replace(has_dot=not source.has_dot)
    elif kind == 'spatial' and source.position:
        yield source._replace(position=OPPOSITE_DIRECTIONS[source.position])
    elif kind == 'spatial' and source.relation:
        yield source._replace(relation=OPPOSITE_DIRECTIONS[source.relation])
    elif source.anchor:
        for anchor in _propose_edits(source.anchor, kind, rng):
            yield source._replace(anchor=anchor)
    elif source.size and (not source.color or rng.random() < _EDIT_SIZE_PROBABILITY):
        yield from (source._replace(size=size) for size in SIZES)
    else:
        yield from (source._replace(color=color) for color in _rotate_randomly(COLORS, rng))


def _rotate_randomly[T](items: Sequence[T], rng: random.Random) -> list[T]:
    """Return `items` rotated by a random offset, which is much cheaper than a shuffle."""
    start = int(rng.random() * len(items))
    return [*items[start:], *items[:start]]


def _iter_plural_pairs(image: str) -> Iterator[tuple[Record, Record]]:
    """Yield each true plural of the scene `image` with its false alarm, in random order."""
    layout, rng = get_scene_layout(image), random.Random(f'plurals of {image}')
    weights = dict(_iter_true_plurals(layout))
    used_negatives = set()
    while weights:
        [positive] = rng.choices(list(weights), list(weights.values()))
        del weights[positive]
        edits = _iter_false_plurals(positive, layout)
        if unused_edits := [edit for edit in edits if edit[0] not in used_negatives]:
            negative, kind = rng.choice(unused_edits)
            used_negatives.add(negative)
            quantifier = rng.choice(get_quantifiers(positive.shape, positive.target_count))
            text, size = positive.format_text(quantifier), (SCENE_SIZE, SCENE_SIZE)
            boxes = tuple(obj.box for obj in positive.resolve(layout).group)
            extra = {'family': 'plural', 'category': positive.shape}
            negative_extra = extra | {'category': negative.shape, 'source_text': text}
            yield (
                Record(image, text, boxes, *size, extra=extra),
                Record(image, negative.format_text(quantifier), (), *size, kind, negative_extra),
            )


def _iter_true_plurals(layout: Layout) -> Iterator[tuple[_Description, int]]:
    """Yield each true plural, with and without a count, and its sampling weight."""
    for obj, (fields, weight) in product(layout, _PLURAL_WEIGHTS.items()):
        num_same_shape = sum(other.shape == obj.shape for other in layout)
        for position in DIRECTIONS if 'position' in fields else [None]:
            plural = _Description(*_get_appearance(obj, fields), position=position, target_count=0)
            if num_same_shape > 1 and (count := len(plural.resolve(layout).group)):
                factor = _SUBSET_WEIGHT if count < num_same_shape else 1
                yield plural, weight * factor
                yield plural._replace(target_count=count), weight * factor


def _iter_false_plurals(plural: _Description, layout: Layout) -> Iterator[tuple[_Description, str]]:
    """Yield each false one-word edit of `plural`, with its kind."""
    for field, (kind, values) in _PLURAL_EDITS.items():
        for value in values if getattr(plural, field) is not None else ():
            edited = plural._replace(**{field: value})  # type: ignore[arg-type]
            resolution = edited.resolve(layout)
            if resolution.refutes(edited.target_count):
                yield edited, kind if resolution.refutes() else 'count'
