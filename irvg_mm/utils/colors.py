"""Rule-based classification of pixels into the eleven basic color terms."""

import numpy as np
from PIL import Image

from irvg_mm.utils.boxes import Box

# The names appear in generated expressions, and their order defines feature channels.
COLOR_NAMES = (
    *('black', 'grey', 'white', 'red', 'orange', 'yellow'),
    *('green', 'blue', 'purple', 'pink', 'brown'),
)
_CENTER_REGION = (0.2, 0.2, 0.8, 0.8)
_TORSO_REGION = (0.28, 0.25, 0.72, 0.52)


def classify_pixel_colors(image: np.ndarray) -> np.ndarray:
    """Map a (H, W, 3) uint8 BGR `image` to (H, W) indices into `COLOR_NAMES`."""
    hsv = np.asarray(Image.fromarray(np.ascontiguousarray(image[..., ::-1])).convert('HSV')) / 255
    hue, saturation, value = hsv[..., 0] * 360, hsv[..., 1], hsv[..., 2]
    is_achromatic = (saturation < 0.2) | (saturation * value < 0.1)
    is_reddish = (hue < 12) | (hue >= 335)
    # Hue is in degrees. The first matching rule applies, and purple is the default.
    rules = {
        'black': (value < 0.16) | (is_achromatic & (value < 0.3)),
        'white': is_achromatic & (value > 0.66),
        'grey': is_achromatic,
        'pink': (hue >= 300) & (value > 0.55) & ((saturation < 0.55) | (hue < 335)),
        'red': is_reddish & (saturation >= 0.45),
        'orange': (hue < 38) & (saturation >= 0.62) & (value > 0.62),
        'yellow': (hue >= 38) & (hue < 68) & (saturation >= 0.42) & (value > 0.5),
        'brown': is_reddish | (hue < 55),
        'green': hue < 175,
        'blue': hue < 255,
    }
    indices = [COLOR_NAMES.index(name) for name in rules]
    return np.select(list(rules.values()), indices, COLOR_NAMES.index('purple'))


def get_color_region(category: str) -> Box:
    """Return the region that determines the color of a `category`, as xyxy fractions of its box."""
    return _TORSO_REGION if category == 'person' else _CENTER_REGION


def crop_region(grid: np.ndarray, box: Box, region: Box = (0, 0, 1, 1)) -> np.ndarray:
    """Return a view of the (H, W) `grid`: `box` is in fractions of it, and `region` of `box`."""
    x1, y1, x2, y2 = box
    height, width = grid.shape
    left, right = (round((x1 + fraction * (x2 - x1)) * width) for fraction in region[0::2])
    top, bottom = (round((y1 + fraction * (y2 - y1)) * height) for fraction in region[1::2])
    return grid[top:bottom, left:right]


def compute_color_fractions(color_indices: np.ndarray) -> np.ndarray:
    """Return the normalized histogram of `color_indices`, with one bin per color name."""
    counts = np.bincount(color_indices.ravel(), minlength=len(COLOR_NAMES))
    return counts / max(color_indices.size, 1)
