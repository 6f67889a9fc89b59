"""The annotated objects of one image, with their geometry, colors and label completeness.

Lengths are fractions of the image's width or height, and areas are fractions of its area.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from irvg_mm.generation.predicates import (
    PERPENDICULAR_DIRECTIONS,
    MatchLevel,
    Predicate,
    Resolution,
    resolve_all,
    resolve_by,
    resolve_position,
    resolve_relation,
)
from irvg_mm.language.class_names import CategoryVocabulary
from irvg_mm.language.lexicon import (
    HORIZONTAL_DIRECTIONS,
    OPPOSITE_DIRECTIONS,
    parse_phrase_groups,
    parse_substitutions,
)
from irvg_mm.records.coco import AnnotatedImage
from irvg_mm.utils.boxes import Box
from irvg_mm.utils.colors import (
    COLOR_NAMES,
    classify_pixel_colors,
    compute_color_fractions,
    crop_region,
    get_color_region,
)

_MIN_AREA, _MIN_SIZE = 0.004, 0.025
#: Larger counts are hard to verify visually, and the limit keeps generation time linear.
_MAX_COUNTABLE_INSTANCES = 12

#: An object at a border has its center and its far edge within these distances of it.
_BORDER_MAX_CENTER, _BORDER_MAX_END = 0.33, 0.55
#: The offsets from the image center within which an object is clearly in the middle.
MIDDLE_MAX_X_OFFSET, _MIDDLE_MAX_Y_OFFSET = 0.08, 0.2
_MIDDLE_MAX_AREA = 0.5
_MIDDLE_EXCLUDED_X_OFFSET = 0.3
#: The overlap, relative to the smaller object, up to which one object is beyond another.
_BEYOND_MAX_OVERLAP = 0.15
#: The distance between ordered centers: absolute, and relative to the smaller object.
_ORDER_MIN_MARGIN, _ORDER_RELATIVE_MARGIN = 0.05, 0.4
#: The distances between two boxes at which a relation is clear, weak or excluded.
_NEAR_CLEAR_GAP, _NEAR_WEAK_GAP, _MAX_RELATION_GAP = 0.04, 0.2, 0.35
_NEAR_MAX_BOTTOM_OFFSET = 0.1
_RELATION_MIN_ALIGNMENT = 0.5
_RELATION_WEAK_OFFSET = 0.03
_VERTICAL_RELATION_MAX_AREA_RATIO = 3

#: Images are downsampled to at most this size, which bounds the cost of each box.
COLOR_GRID_SIZE = 160
_MIN_COLOR_PIXELS = 20
_MIN_VISIBLE_FRACTION = 0.75
_GRAYSCALE_MAX_CHROMA, _DARK_MAX_VALUE = 16, 70
#: The fractions of an object's pixels with its dominant color and with its second color.
_MIN_DOMINANT_FRACTION, _MAX_SECOND_FRACTION = 0.6, 0.25
_BLACK_MAX_TINT_FRACTION = 0.1
#: A color is excluded below these fractions of the box's inner region and of the whole box.
_EXCLUDED_INNER_FRACTION, _EXCLUDED_BOX_FRACTION = 0.12, 0.15
#: The colors that each color can be confused with, through lighting or naming.
_SIMILAR_COLORS = parse_substitutions("""
    black > grey; grey > white black; white > grey yellow brown; red > orange pink brown;
    orange > red yellow brown; yellow > orange brown; green >; blue > purple;
    purple > blue pink; pink > red purple; brown > orange yellow red black
""")
_COLOR_SIMILARITY = np.array(
    [[other in (color, *_SIMILAR_COLORS[color]) for other in COLOR_NAMES] for color in COLOR_NAMES]
)
#: The lookup table of color names has this many bits per channel.
_LUT_BITS = 6
_COLOR_BITS = 1 << np.arange(len(COLOR_NAMES))
#: Categories whose box center shows something else, or that are not described by color.
[_COLORLESS_CATEGORIES] = parse_phrase_groups("""
    bicycle bench chair skis tennis_racket baseball_bat fork knife spoon scissors toothbrush
    potted_plant dining_table bowl wine_glass tv laptop cell_phone microwave oven clock
    traffic_light zebra giraffe pizza sandwich hot_dog orange broccoli carrot
""")


def normalize_box(box: Box, image_size: tuple[int, int]) -> Box:
    """Divide the xyxy pixel `box` by `image_size` (width, height), and clip it to [0, 1]."""
    fractions = (value / size for value, size in zip(box, image_size * 2, strict=True))
    x1, y1, x2, y2 = (min(max(fraction, 0.0), 1.0) for fraction in fractions)
    return x1, y1, x2, y2


@dataclass(slots=True, eq=False)
class LabeledObject:
    """An annotated instance, which implements `SpatialObject`.

    Attributes:
        box: The annotated xyxy box, in pixels.
        normalized_box: The result of `normalize_box`.
        color: The dominant color, or the empty string if there is none.
        excluded_color_bits: Bit i is set if `COLOR_NAMES[i]` clearly does not describe it.
        is_difficult: Whether the annotation is marked as difficult.
    """

    category: str
    box: Box
    normalized_box: Box
    color: str = ''
    excluded_color_bits: int = 0
    is_difficult: bool = False

    @property
    def area(self) -> float:
        """The normalized area."""
        x1, y1, x2, y2 = self.normalized_box
        return (x2 - x1) * (y2 - y1)

    @property
    def is_tiny(self) -> bool:
        """Whether the box is too small or thin to describe."""
        x1, y1, x2, y2 = self.normalized_box
        return self.area < _MIN_AREA or min(x2 - x1, y2 - y1) < _MIN_SIZE

    @property
    def is_salient(self) -> bool:
        """Whether the object is neither tiny nor marked as difficult."""
        return not (self.is_difficult or self.is_tiny)

    def get_span(self, direction: str) -> tuple[float, float]:
        """Return the distances of the near and far edges from the image border in `direction`."""
        x1, y1, x2, y2 = self.normalized_box
        start, end = (x1, x2) if direction in HORIZONTAL_DIRECTIONS else (y1, y2)
        return (start, end) if direction in ('left', 'top') else (1 - end, 1 - start)

    def get_center(self, direction: str) -> float:
        """Return the distance of the center from the image border in `direction`."""
        start, end = self.get_span(direction)
        return (start + end) / 2

    def compute_overlap(self, other: 'LabeledObject', direction: str) -> float:
        """Return the overlap with `other` along `direction`, relative to the shorter span."""
        (start, end), (other_start, other_end) = self.get_span(direction), other.get_span(direction)
        min_length = min(end - start, other_end - other_start)
        return (min(end, other_end) - max(start, other_start)) / min_length if min_length else 0

    def is_beyond(self, other: 'LabeledObject', direction: str) -> bool:
        """Return whether this lies in `direction` from `other`, with almost no overlap."""
        (start, end), (other_start, other_end) = self.get_span(direction), other.get_span(direction)
        return end - other_start <= _BEYOND_MAX_OVERLAP * min(end - start, other_end - other_start)

    def precedes(self, other: 'LabeledObject', direction: str) -> bool:
        """Return whether the center and both edges come before `other`'s from `direction`."""
        (start, end), (other_start, other_end) = self.get_span(direction), other.get_span(direction)
        min_length = min(end - start, other_end - other_start)
        margin = max(_ORDER_MIN_MARGIN, _ORDER_RELATIVE_MARGIN * min_length)
        offset = other.get_center(direction) - self.get_center(direction)
        return offset > margin and start < other_start and end < other_end

    def match_position(self, position: str) -> MatchLevel:
        """Return how well `position`, a direction or `'middle'`, describes the object."""
        if position != 'middle':
            is_opposite = self._is_at_border(OPPOSITE_DIRECTIONS[position])
            return _get_match_level(self._is_at_border(position), is_opposite)
        x_offset, y_offset = abs(self.get_center('left') - 0.5), abs(self.get_center('top') - 0.5)
        is_centered = x_offset < MIDDLE_MAX_X_OFFSET and y_offset < _MIDDLE_MAX_Y_OFFSET
        return _get_match_level(
            is_centered and self.area < _MIDDLE_MAX_AREA, x_offset > _MIDDLE_EXCLUDED_X_OFFSET
        )

    def match_relation(self, relation: str, anchor: 'LabeledObject') -> MatchLevel:
        """Return how well `relation` to `anchor`, a direction or `'near'`, describes it."""
        x1, y1, x2, y2 = self.normalized_box
        left, top, right, bottom = anchor.normalized_box
        gap = math.hypot(max(x1 - right, left - x2, 0), max(y1 - bottom, top - y2, 0))
        if relation == 'near':
            is_beside = self.is_beyond(anchor, 'left') or self.is_beyond(anchor, 'right')
            # Adjacent objects on the ground have similar bottom edges; others differ in depth.
            is_same_depth = abs(y2 - bottom) < _NEAR_MAX_BOTTOM_OFFSET
            is_clear = gap < _NEAR_CLEAR_GAP and is_beside and is_same_depth
            return _get_match_level(is_clear, gap > _MAX_RELATION_GAP, gap >= _NEAR_WEAK_GAP)
        # A higher object of a very different size is usually behind the anchor, not above it.
        max_ratio = _VERTICAL_RELATION_MAX_AREA_RATIO
        is_same_depth = (
            relation in HORIZONTAL_DIRECTIONS
            or anchor.area / max_ratio < self.area < anchor.area * max_ratio
        )
        alignment = self.compute_overlap(anchor, PERPENDICULAR_DIRECTIONS[relation])
        is_aligned = alignment > _RELATION_MIN_ALIGNMENT and gap < _MAX_RELATION_GAP
        return _get_match_level(
            is_same_depth and is_aligned and self.is_beyond(anchor, relation),
            self.is_beyond(anchor, OPPOSITE_DIRECTIONS[relation]),
            self.get_center(relation) >= anchor.get_center(relation) + _RELATION_WEAK_OFFSET,
        )

    def match_color(self, color: str) -> MatchLevel:
        """Return how well `color`, one of `COLOR_NAMES`, describes the object."""
        is_excluded = bool(self.excluded_color_bits >> COLOR_NAMES.index(color) & 1)
        return _get_match_level(color == self.color, is_excluded)

    def _is_at_border(self, direction: str) -> bool:
        start, end = self.get_span(direction)
        return (start + end) / 2 < _BORDER_MAX_CENTER and end < _BORDER_MAX_END


def _get_match_level(is_clear: bool, is_excluded: bool, is_weak: bool = False) -> MatchLevel:
    if is_excluded:
        return MatchLevel.EXCLUDED
    return MatchLevel.WEAK if is_weak else MatchLevel.CLEAR if is_clear else MatchLevel.POSSIBLE


class LabeledScene:
    """The `objects` of one image by category, and the completeness of its annotations.

    Args:
        annotations: The image's instance annotations.
        size: The image's width and height.
        vocabulary: The dataset's categories.
        partly_labeled: The categories that can have unannotated instances in any image.
    """

    def __init__(
        self,
        annotations: AnnotatedImage,
        size: tuple[int, int],
        vocabulary: CategoryVocabulary,
        partly_labeled: frozenset[str] = frozenset(),
    ) -> None:
        self.annotations, self.size, self.vocabulary = annotations, size, vocabulary
        self._partly_labeled = partly_labeled
        self._reliability_cache: dict[str, bool] = {}
        self.crowd_categories = {item.category for item in annotations.instances if item.is_crowd}
        self.objects: dict[str, list[LabeledObject]] = {}
        for category, box, _, is_difficult in annotations.instances:
            obj = LabeledObject(category, box, normalize_box(box, size), is_difficult=is_difficult)
            self.objects.setdefault(category, []).append(obj)

    def __iter__(self) -> Iterator[LabeledObject]:
        return (obj for objects in self.objects.values() for obj in objects)

    def is_exhaustive(self, category: str) -> bool:
        """Return whether every instance of `category` has a box, even if there is none."""
        if category in self._partly_labeled or category in self.annotations.not_exhaustive:
            return False
        negatives = self.annotations.negative_categories
        return category in self.objects or negatives is None or category in negatives

    def is_ambiguous(self, category: str) -> bool:
        """Return whether `category` also describes a crowd or an object of another category."""
        hyponyms = self.vocabulary.hyponyms[category]
        return category in self.crowd_categories or self._may_contain(hyponyms)

    def get_unique_object(self, category: str) -> LabeledObject | None:
        """Return the object that the name `category` identifies on its own, or None."""
        objects = self.objects.get(category, ())
        if len(objects) != 1 or not self.is_exhaustive(category) or self.is_ambiguous(category):
            return None
        return objects[0]

    def has_reliable_count(self, category: str) -> bool:
        """Return whether a person would count exactly the annotated instances of `category`."""
        if category not in self.objects:
            return self._is_complete_and_distinct(category)
        if category not in self._reliability_cache:
            self._reliability_cache[category] = (
                len(self.objects[category]) <= _MAX_COUNTABLE_INSTANCES
                and category not in self.crowd_categories
                and self._is_complete_and_distinct(category)
                and all(obj.is_salient for obj in self.objects[category])
            )
        return self._reliability_cache[category]

    def resolve(self, predicate: Predicate) -> Resolution[LabeledObject]:
        """Match `predicate` against the objects. Size and order exclude none of them."""
        objects = self.objects.get(predicate.category, [])
        if predicate.family == 'colour':
            return resolve_by(objects, lambda obj: obj.match_color(predicate.value))
        if predicate.family == 'position':
            return resolve_position(objects, predicate.value, predicate.target_count)
        if predicate.family == 'relation':
            return resolve_relation(objects, predicate.value, self.objects[predicate.anchor])
        return resolve_all(objects)

    def _is_complete_and_distinct(self, category: str) -> bool:
        confusables = self.vocabulary.confusables[category]
        return self.is_exhaustive(category) and not self._may_contain(confusables)

    def _may_contain(self, categories: set[str]) -> bool:
        """Return whether any of `categories` is annotated or can be present without a box."""
        return bool(categories) and not (
            self.objects.keys().isdisjoint(categories)
            and self._partly_labeled.isdisjoint(categories)
            and self.annotations.not_exhaustive.isdisjoint(categories)
        )


def measure_colors(scene: LabeledScene, image: np.ndarray) -> None:
    """Set the color attributes of the objects of `scene` from its (H, W, 3) uint8 BGR `image`."""
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((COLOR_GRID_SIZE,) * 2, Image.Resampling.NEAREST, reducing_gap=None)
    channels = np.asarray(thumbnail).transpose(2, 0, 1).copy()
    values = channels.max(axis=0)
    is_grayscale = (values - channels.min(axis=0)).max() < _GRAYSCALE_MAX_CHROMA
    is_dark = np.count_nonzero(values < _DARK_MAX_VALUE) > values.size / 2
    if is_grayscale or is_dark:
        return
    blue, green, red = (channels >> (8 - _LUT_BITS)).astype(np.int32)
    color_map = _build_color_lookup_table().take((blue << _LUT_BITS | green) << _LUT_BITS | red)
    # Where boxes overlap, the smaller object is assumed to be in front.
    objects = sorted(scene, key=lambda obj: -obj.area)
    instance_map = np.full(color_map.shape, -1, np.int32)
    for index, obj in enumerate(objects):
        crop_region(instance_map, obj.normalized_box)[:] = index
    # The rows of skipped objects remain ones, which exclude no color.
    inner_fractions, box_fractions = np.ones((2, len(objects), len(COLOR_NAMES)))
    for index, obj in enumerate(objects):
        category, box = scene.vocabulary.coco_names[obj.category], obj.normalized_box
        region = get_color_region(category)
        inner_colors = crop_region(color_map, box, region)
        if category in _COLORLESS_CATEGORIES or not inner_colors.size:
            continue
        inner_fractions[index] = compute_color_fractions(inner_colors)
        box_fractions[index] = compute_color_fractions(crop_region(color_map, box))
        color = _find_dominant_color(inner_fractions[index].tolist(), category == 'person')
        if color and inner_colors.size >= _MIN_COLOR_PIXELS:
            num_visible = np.count_nonzero(crop_region(instance_map, box, region) == index)
            obj.color = color if num_visible > _MIN_VISIBLE_FRACTION * inner_colors.size else ''
    is_excluded = inner_fractions @ _COLOR_SIMILARITY.T < _EXCLUDED_INNER_FRACTION
    is_excluded &= box_fractions < _EXCLUDED_BOX_FRACTION
    for obj, bits in zip(objects, (is_excluded @ _COLOR_BITS).tolist(), strict=True):
        obj.excluded_color_bits = bits


@cache
def _build_color_lookup_table() -> np.ndarray:
    """Precompute `classify_pixel_colors` for the center of each quantized BGR color."""
    bin_width = 256 >> _LUT_BITS
    bins = np.indices((1 << _LUT_BITS,) * 3, np.uint8).reshape(3, 1, -1).T
    pixels = bins * bin_width + bin_width // 2
    return classify_pixel_colors(pixels).ravel().astype(np.uint8)


def _find_dominant_color(fractions: list[float], is_person: bool) -> str:
    second_fraction, top_fraction = sorted(fractions)[-2:]
    color = COLOR_NAMES[fractions.index(top_fraction)]
    # Gray is often white in shadow, and brown on a person is often skin.
    if color == 'grey' or (is_person and color == 'brown'):
        return ''
    # Dark green and dark blue are classified as black, except in highlights.
    tint_fraction = sum(fractions[COLOR_NAMES.index(name)] for name in ('green', 'blue'))
    if color == 'black' and tint_fraction > _BLACK_MAX_TINT_FRACTION:
        return ''
    return (
        color
        if top_fraction >= _MIN_DOMINANT_FRACTION and second_fraction <= _MAX_SECOND_FRACTION
        else ''
    )
