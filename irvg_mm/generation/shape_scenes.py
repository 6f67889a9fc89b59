"""Synthetic scenes of colored shapes. Nothing is stored: a scene's image name is its seed."""

import random
import re
from functools import cache
from typing import NamedTuple

import numpy as np

from irvg_mm.errors import InputError
from irvg_mm.generation.predicates import PERPENDICULAR_DIRECTIONS, MatchLevel
from irvg_mm.language.lexicon import HORIZONTAL_DIRECTIONS
from irvg_mm.utils.boxes import Box

_BGR_BY_COLOR = {
    'red': (45, 45, 235),
    'green': (60, 200, 50),
    'blue': (250, 120, 50),
    'yellow': (40, 220, 240),
    'purple': (220, 60, 185),
    'white': (240, 240, 240),
}
_WIDTHS_BY_SIZE = {'small': range(18, 22), 'large': range(28, 34)}

SCENE_SIZE = 96
SHAPES = ('circle', 'square', 'triangle')
COLORS = tuple(_BGR_BY_COLOR)
SIZES = tuple(_WIDTHS_BY_SIZE)

_NUM_OBJECTS = 4
_MIN_BOX_GAP = 2
#: A center within this many pixels of another, or of the image center, is spatially ambiguous.
_SPATIAL_MARGIN = 10
_MAX_PLACEMENT_ATTEMPTS = 20
_BACKGROUND_LEVELS = range(24, 44)
_DOT_PROBABILITY = 0.5
_DOT_RADIUS_RATIO = 0.17  # of the object's width
_SCENE_NAME_PATTERN = re.compile(r'.+/[0-9]{6,}\.png')


class ShapeObject(NamedTuple):
    """A shape inscribed in a square box of `width` pixels, which implements `SpatialObject`."""

    shape: str
    color: str
    size: str
    has_dot: bool
    left: int
    top: int
    width: int

    @property
    def box(self) -> Box:
        """The xyxy box, in pixels."""
        left, top = float(self.left), float(self.top)
        return left, top, left + self.width, top + self.width

    def get_center(self, direction: str) -> float:
        """Return the pixel distance of the center from the image border in `direction`."""
        center = (self.left if direction in HORIZONTAL_DIRECTIONS else self.top) + self.width / 2
        return center if direction in ('left', 'top') else SCENE_SIZE - center

    def precedes(self, other: 'ShapeObject', direction: str) -> bool:
        """Return whether this clearly comes before `other`, counting from `direction`."""
        return other.get_center(direction) - self.get_center(direction) >= _SPATIAL_MARGIN

    def match_position(self, position: str) -> MatchLevel:
        """Return how clearly the object is in the `position` half of the image."""
        offset = SCENE_SIZE / 2 - self.get_center(position)
        if offset <= -_SPATIAL_MARGIN:
            return MatchLevel.EXCLUDED
        return MatchLevel.CLEAR if offset >= _SPATIAL_MARGIN else MatchLevel.POSSIBLE

    def match_relation(self, relation: str, anchor: 'ShapeObject') -> MatchLevel:
        """Return how clearly the object lies in the direction `relation` from `anchor`."""
        offset = anchor.get_center(relation) - self.get_center(relation)
        if offset <= -_SPATIAL_MARGIN:
            return MatchLevel.EXCLUDED
        # Boxes never overlap, so within 45 degrees one lies almost entirely beyond the other.
        lateral = PERPENDICULAR_DIRECTIONS[relation]
        lateral_offset = abs(self.get_center(lateral) - anchor.get_center(lateral))
        return MatchLevel.CLEAR if offset >= lateral_offset else MatchLevel.POSSIBLE


Layout = tuple[ShapeObject, ...]


def format_scene_name(split: str, index: int) -> str:
    """Return the `image` value, and thus the seed, of scene `index` in `split`."""
    return f'{split}/{index:06d}.png'


def get_scene_layout(image: str) -> Layout:
    """Return the objects of the scene named `image`."""
    if not _SCENE_NAME_PATTERN.fullmatch(image):
        raise InputError(f'{image}: not the name of a generated scene, such as train/000012.png')
    return sample_layout(random.Random(image))


def sample_layout(rng: random.Random) -> Layout:
    """Sample four objects with disjoint boxes from `rng`."""
    # At most two objects share both shape and color, so that some can always be identified.
    appearances: list[tuple[str, str]] = []
    while len(set(appearances)) < _NUM_OBJECTS - 1:
        appearances = [(rng.choice(SHAPES), rng.choice(COLORS)) for _ in range(_NUM_OBJECTS)]
    # Resampling sizes after a failed placement would favor small objects. 'large' sorts first,
    # so the largest objects are placed first.
    sizes = sorted(rng.choices(SIZES, k=_NUM_OBJECTS))
    widths = [rng.choice(_WIDTHS_BY_SIZE[size]) for size in sizes]
    squares = None
    while squares is None:
        squares = _place_squares(widths, rng)
    return tuple(
        ShapeObject(shape, color, size, rng.random() < _DOT_PROBABILITY, *square)
        for (shape, color), size, square in zip(appearances, sizes, squares, strict=True)
    )


def _place_squares(widths: list[int], rng: random.Random) -> list[tuple[int, int, int]] | None:
    """Return each square's left, top and width, or None if rejection sampling fails."""
    squares: list[tuple[int, int, int]] = []
    for width in widths:
        num_positions, min_offset = SCENE_SIZE - width + 1, -width - _MIN_BOX_GAP
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            left, top = int(rng.random() * num_positions), int(rng.random() * num_positions)
            for x, y, other_width in squares:
                max_offset = other_width + _MIN_BOX_GAP
                if min_offset < left - x < max_offset and min_offset < top - y < max_offset:
                    break
            else:
                squares.append((left, top, width))
                break
        else:
            return None
    return squares


def render_scene(image: str) -> np.ndarray:
    """Render the scene named `image` as a (96, 96, 3) uint8 BGR array."""
    layout = get_scene_layout(image)
    # Changing this seed string changes the data, which breaks exact resuming.
    background = random.Random(f'background of {image}').choices(_BACKGROUND_LEVELS, k=3)
    canvas = np.empty((SCENE_SIZE, SCENE_SIZE, 3), np.uint8)
    canvas[:] = np.full((SCENE_SIZE, 3), background, np.uint8)  # faster than broadcasting a pixel
    for obj in layout:
        mask, pixels = _render_sprite(obj.shape, obj.color, obj.has_dot, obj.width)
        patch = canvas[obj.top : obj.top + obj.width, obj.left : obj.left + obj.width]
        np.copyto(patch, pixels, where=mask)
    return canvas


@cache
def _render_sprite(shape: str, color: str, has_dot: bool, width: int) -> tuple[np.ndarray, ...]:
    """Return an object's mask and pixels, both (width, width, 3) and horizontally symmetric."""
    y, x = np.mgrid[:width, :width] + 0.5
    x -= width / 2
    centroid_y = width / 2
    if shape == 'circle':
        mask = np.hypot(x, y - centroid_y) <= width / 2
    elif shape == 'triangle':
        mask = np.abs(x) <= (y + 0.5) / 2
        centroid_y = width * 2 / 3
    else:
        mask = np.ones((width, width), bool)
    pixels = np.full((width, width, 3), _BGR_BY_COLOR[color], np.uint8)
    if has_dot:
        pixels[np.hypot(x, y - centroid_y) <= _DOT_RADIUS_RATIO * width] = 0
    return np.dstack([mask] * 3), pixels
