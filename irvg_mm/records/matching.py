"""One-to-one matching of predicted boxes to ground-truth boxes.

NumPy and SciPy are imported only for a record with several boxes.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from irvg_mm.utils.boxes import Box, compute_box_giou, compute_box_iou

if TYPE_CHECKING:
    import numpy as np

HIT_IOU_THRESHOLD = 0.5
GREC_GIOU_THRESHOLD = 0.5
MAX_TARGETS = 5000  # Matching takes quadratic time and memory.

_CHUNK_SIZE = 128


def has_perfect_matching(boxes: Sequence[Box], targets: Sequence[Box]) -> bool:
    """Return whether `boxes` match `targets` one-to-one with IoU above `HIT_IOU_THRESHOLD`."""
    if len(boxes) != len(targets):
        return False
    if len(boxes) < 2:
        return not boxes or compute_box_iou(boxes[0], targets[0]) > HIT_IOU_THRESHOLD

    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    adjacency = _compute_iou_matrix(boxes, targets, generalized=False) > HIT_IOU_THRESHOLD
    return bool((maximum_bipartite_matching(csr_array(adjacency)) >= 0).all())


def has_grec_matching(boxes: Sequence[Box], targets: Sequence[Box]) -> bool:
    """Return whether `boxes` have F1 = 1 on `targets` under GREC's greedy matching by GIoU."""
    if len(boxes) != len(targets):
        return False
    if len(boxes) < 2:
        return not boxes or compute_box_giou(boxes[0], targets[0]) >= GREC_GIOU_THRESHOLD

    import numpy as np

    gious = _compute_iou_matrix(boxes, targets, generalized=True).ravel()
    candidates = np.flatnonzero(gious >= GREC_GIOU_THRESHOLD)
    candidates = candidates[np.argsort(-gious[candidates], kind='stable')]
    is_free_box, is_free_target = np.ones((2, len(boxes)), bool)
    for start in range(0, len(candidates), _CHUNK_SIZE):
        rows, columns = np.divmod(candidates[start : start + _CHUNK_SIZE], len(targets))
        # Where many boxes overlap, this discards most candidates without a Python loop.
        is_free = is_free_box[rows] & is_free_target[columns]
        for row, column in zip(rows[is_free].tolist(), columns[is_free].tolist(), strict=True):
            if is_free_box[row] and is_free_target[column]:
                is_free_box[row] = is_free_target[column] = False
    return not is_free_target.any()


def _compute_iou_matrix(
    boxes: Sequence[Box], targets: Sequence[Box], generalized: bool
) -> 'np.ndarray':
    """Return the (N, M) IoU or GIoU of N xyxy `boxes` and M `targets`."""
    import numpy as np

    matrix = np.empty((len(boxes), len(targets)))
    b = np.array(targets, float).T.copy()
    for start in range(0, len(boxes), _CHUNK_SIZE):  # Chunks bound the size of the temporaries.
        a = np.array(boxes[start : start + _CHUNK_SIZE], float).T[..., None]
        width, height = (np.minimum(a[2:], b[2:, None]) - np.maximum(a[:2], b[:2, None])).clip(0)
        intersection = width * height
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
        with np.errstate(invalid='ignore'):  # Two empty boxes give NaN, which matches nothing.
            iou = intersection / union
            if generalized:
                width, height = np.maximum(a[2:], b[2:, None]) - np.minimum(a[:2], b[:2, None])
                iou -= (width * height - union) / (width * height)
        matrix[start : start + _CHUNK_SIZE] = iou
    return matrix
