"""Predicates, and the rules that resolve them to objects of a labeled image or synthetic scene.

Each object type rates spatial terms with its own margins. The functions here combine those
ratings to decide whether an expression is true, false or ambiguous.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

#: The values of `Predicate.record_family`.
FAMILIES = ('name', 'position', 'order', 'size', 'colour', 'relation', 'plural')
#: For each direction, one that is perpendicular to it.
PERPENDICULAR_DIRECTIONS = {'left': 'top', 'right': 'top', 'top': 'left', 'bottom': 'left'}
_MIN_GROUP_SIZE = 2
#: Annotators tend to miss members of a larger group.
_MAX_GROUP_SIZE = 6


class Predicate(NamedTuple):
    """The meaning of an expression, independent of its template.

    Attributes:
        family: The property that selects the target, such as `'position'` or `'size'`.
        category: The target's category.
        value: A direction, size or color, depending on `family`.
        rank: The one-based rank in the `'order'` family, and otherwise 0.
        anchor: The category of the reference object in the `'relation'` family.
        target_count: The number of targets; 0 means all matching objects.
    """

    family: str
    category: str
    value: str = ''
    rank: int = 0
    anchor: str = ''
    target_count: int = 1

    @property
    def record_family(self) -> str:
        """The value of a generated record's `family` key."""
        return self.family if self.target_count == 1 else 'plural'


class MatchLevel(IntEnum):
    """How well a term describes an object."""

    EXCLUDED = 0
    WEAK = 1  # not excluded, but does not make a clear match ambiguous
    POSSIBLE = 2
    CLEAR = 3


class SpatialObject(Protocol):
    """An object that rates spatial terms. A `direction` is left, right, top or bottom."""

    def get_center(self, direction: str) -> float:
        """Return the distance of the center from the image border in `direction`."""

    def precedes(self, other: Self, direction: str) -> bool:
        """Return whether this clearly comes before `other`, counting from `direction`."""

    def match_position(self, position: str) -> MatchLevel:
        """Return how well the image `position` describes the object, regardless of others."""

    def match_relation(self, relation: str, anchor: Self) -> MatchLevel:
        """Return how well `relation` to `anchor` describes the object."""


@dataclass(slots=True)
class Resolution[T: SpatialObject]:
    """The objects that an expression matches.

    Attributes:
        clear_matches: The objects rated `CLEAR`.
        num_possible: The number of objects rated `POSSIBLE` or higher.
        num_candidates: The number of objects that are not `EXCLUDED`.
    """

    clear_matches: Sequence[T]
    num_possible: int
    num_candidates: int

    @property
    def target(self) -> T | None:
        """The unambiguous target of a singular expression, or None."""
        return self.clear_matches[0] if len(self.clear_matches) == self.num_possible == 1 else None

    @property
    def group(self) -> Sequence[T]:
        """The unambiguous targets of a plural expression, or an empty sequence."""
        is_group = 1 < len(self.clear_matches) == self.num_candidates <= _MAX_GROUP_SIZE
        return self.clear_matches if is_group else ()

    def refutes(self, count: int = 0) -> bool:
        """Return whether an expression for `count` objects (0 for any number) is certainly false.

        Only too few candidates refute it: "both" among three objects is merely ambiguous.
        """
        return self.num_candidates < (count or 1)


def resolve_all[T: SpatialObject](objects: Sequence[T]) -> Resolution[T]:
    """Resolve an expression that clearly matches all `objects`."""
    return Resolution(objects, len(objects), len(objects))


def resolve_by[T: SpatialObject](
    objects: Sequence[T], match: Callable[[T], MatchLevel]
) -> Resolution[T]:
    """Resolve an expression by rating each of `objects` with `match`."""
    clear_matches, num_possible, num_candidates = [], 0, 0
    for obj in objects:
        if level := match(obj):
            num_candidates += 1
            num_possible += level >= MatchLevel.POSSIBLE
            if level is MatchLevel.CLEAR:
                clear_matches.append(obj)
    return Resolution(clear_matches, num_possible, num_candidates)


def resolve_position[T: SpatialObject](
    objects: Sequence[T], position: str, count: int = 1
) -> Resolution[T]:
    """Resolve "the `count` `objects` at `position`"; 0 means a plural without a number."""
    resolution = resolve_by(objects, lambda obj: obj.match_position(position))
    if resolution.num_candidates < (count or _MIN_GROUP_SIZE) < len(objects):
        # Of two dogs in the right half, one can still be called "the dog on the left".
        resolution.num_candidates = len(objects)
    return resolution


def resolve_extreme[T: SpatialObject](objects: Sequence[T], direction: str) -> Resolution[T]:
    """Resolve "the outermost of `objects` in `direction`", which is ambiguous for a single one."""
    ordered = sorted(objects, key=lambda obj: obj.get_center(direction))
    if len(ordered) > 1 and ordered[0].precedes(ordered[1], direction):
        return resolve_all(ordered[:1])
    return Resolution((), len(ordered), len(ordered))


def resolve_relation[T: SpatialObject](
    objects: Sequence[T], relation: str, anchors: Sequence[T]
) -> Resolution[T]:
    """Resolve "the one of `objects` in `relation` to the anchor"; ambiguous with two `anchors`."""

    def match_anchor(obj: T, anchor: T) -> MatchLevel:
        return MatchLevel.EXCLUDED if obj is anchor else obj.match_relation(relation, anchor)

    if len(anchors) == 1:
        return resolve_by(objects, lambda obj: match_anchor(obj, anchors[0]))
    num_possible = sum(any(match_anchor(obj, anchor) for anchor in anchors) for obj in objects)
    return Resolution((), num_possible, num_possible)
