"""Model inputs and training targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class PaddedImages(NamedTuple):
    """The input of the image tower."""

    pixels: Tensor  # (B, 3, height, width), normalized RGB, padded at the bottom and the right
    sizes: Tensor  # (B, 2), unpadded width and height


class ImageBuckets(NamedTuple):
    """Images grouped by padded shape. Each bucket takes one forward pass of the image tower."""

    buckets: list[PaddedImages]
    image_indices: Tensor  # (B,), the index of each image in the concatenated buckets


class HeatmapTextIndices(NamedTuple):
    """The M texts for which MRCS predicts a heatmap."""

    text_indices: Tensor  # (M,), into the T texts
    expression_indices: Tensor  # (M,), the expression that each text derives from


class TextBatch(NamedTuple):
    """Tokenized expressions, followed by their copies with masked words."""

    tokens: Tensor  # (T, L)
    padding: Tensor  # (T, L)
    image_index: Tensor  # (N,), the image of each expression
    heatmap_indices: HeatmapTextIndices | None = None  # None skips MRCS


@dataclass(frozen=True)
class Batch:
    """The output of the data preprocessor.

    DistributedDataParallel would move the tensors of a tuple to the device. As a dataclass, the
    images stay on the CPU, where the feature caches hash them.

    Attributes:
        images: uint8 BGR tensors of shape (3, height, width), padded only on a cache miss.
        image_paths: The file of each image.
        texts: The tokenized texts.
        token_lists: The unpadded token ids of each text.
    """

    images: Sequence[Tensor]
    image_paths: Sequence[str]
    texts: TextBatch
    token_lists: Sequence[tuple[int, ...]]


class Targets(NamedTuple):
    """The ground truth of N expressions, and the normalizers of the losses."""

    boxes: Tensor  # (N, G, 4), padded at the end
    valid_mask: Tensor  # (N, G), False on padding
    box_count: Tensor  # the mean per rank, with a total of at least 1
    expression_count: Tensor  # the mean per rank
    any_absent: Tensor  # whether any rank has an absent target
    any_multiple: Tensor  # whether any rank has an expression with multiple targets
    edited_token_mask: Tensor | None = None  # (N, L), the tokens edited to create a hard negative
    is_plural: Tensor | bool = False  # (N,), whether the text is plural, even with one target

    @property
    def present(self) -> Tensor:
        """Whether each expression has a target, with shape (N,)."""
        return self.valid_mask[:, 0]


class ClassTargets(NamedTuple):
    """The ground truth of `ClassFinder`: all annotated boxes of B images."""

    boxes_xyxy: Tensor  # (B, G, 4), normalized, zero on padding
    labels: Tensor  # (B, G, classes), one-hot, zero on padding
    negative_weights: Tensor  # (B, classes), 1 if the class is exhaustively annotated, else less
