"""Geometry of single boxes in plain Python. Boxes are xyxy unless stated otherwise."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]
"""(x1, y1, x2, y2), in pixels of the image after its EXIF orientation is applied."""


def compute_box_iou(a: Box, b: Box) -> float:
    """Return the IoU of `a` and `b` in continuous coordinates (width is x2 - x1, without + 1)."""
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / union if union > 0 else 0.0


def compute_box_giou(a: Box, b: Box) -> float:
    """Return the generalized IoU of `a` and `b`."""
    intersection, union = _compute_intersection_and_union(a, b)
    hull_area = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
    return intersection / union - (hull_area - union) / hull_area if union > 0 else 0.0


def convert_xywh_to_xyxy(x: float, y: float, width: float, height: float) -> Box:
    """Convert a top-left corner and a size to xyxy, rounding away floating-point error."""
    return x, y, round(x + width, 10), round(y + height, 10)


def enclose_points(coordinates: Sequence[float]) -> Box:
    """Return the xyxy box that encloses the flat `coordinates` [x, y, x, y, ...]."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return round(min(xs), 2), round(min(ys), 2), round(max(xs), 2), round(max(ys), 2)


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Box:
    """Return the xyxy box that encloses an ellipse rotated by `degrees` about its center (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return enclose_points((x - half_width, y - half_height, x + half_width, y + half_height))


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned bounding box of `box` rotated by `degrees` about its center."""
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    center_x, center_y = (x1 + x2) / 2, (y1 + y2) / 2
    half_width, half_height = (x2 - x1) / 2, (y2 - y1) / 2
    dx, dy = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    x1, y1, x2, y2 = center_x - dx, center_y - dy, center_x + dx, center_y + dy
    return round(x1, 2), round(y1, 2), round(x2, 2), round(y2, 2)


def clip_box(box: Box, width: int | None, height: int | None) -> Box:
    """Clip `box` to an image. A `width` or `height` of None sets no upper bound."""
    bounds = (width or math.inf, height or math.inf) * 2
    x1, y1, x2, y2 = (float(min(max(n, 0), bound)) for n, bound in zip(box, bounds, strict=True))
    return x1, y1, x2, y2


def _compute_intersection_and_union(a: Box, b: Box) -> tuple[float, float]:
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    intersection = width * height if width > 0 and height > 0 else 0
    total_area = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return intersection, total_area - intersection
