"""The base classes of image and text towers, and the pixel color classifier of image towers."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, override

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from irvg_mm.utils.colors import COLOR_NAMES, classify_pixel_colors

# Per RGB channel, on a scale of 0 to 255.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)

_NUM_BINS = 32  # per channel of the lookup table
_BIN_WIDTH = 256 // _NUM_BINS


class Tower(nn.Module):
    """An encoder of one modality.

    A tower can be omitted from a published file if it defines `read_pretrained(path)`, which
    returns the tensors of a hub weights file under the tower's own state dict keys.

    Attributes:
        pretrained: The source of the weights: None if they are random, or '' if it is unspecified.
        revision: The hub commit of `pretrained`.
        stored_options: The keys that `self_contained_options()` returns.
        inner_towers: The class of each nested tower, by its option name, which is also its
            submodule name.
        frozen_parts: The submodules that `FreezeTowersHook` currently keeps in eval mode.
    """

    pretrained: str | None = ''
    revision: str | None = None
    stored_options: tuple[str, ...] = ()
    inner_towers: Mapping[str, type] = MappingProxyType({})
    frozen_parts: tuple[str, ...] = ()

    @property
    def pretrained_parts(self) -> tuple[str, ...]:
        """The pretrained submodules, which may be frozen. '' denotes the whole tower."""
        return () if self.pretrained is None else ('',)

    def self_contained_options(self) -> dict[str, Any]:
        """Return the extra constructor arguments that rebuild this tower without the hub."""
        return {}

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_parts:
            self.get_submodule(name).eval()
        return self


class ImageTower(Tower):
    """An image encoder, called as `tower(pixels, sizes) -> VisualMap`.

    `pixels` (B, 3, height, width) is normalized RGB, and `sizes` (B, 2) holds the unpadded width
    and height. The tower never reads text, so one forward pass serves all expressions of an image.

    Attributes:
        embed_dims: The number of output channels.
        pixel_mean: The normalization mean of each RGB channel, on a scale of 0 to 255.
        pixel_std: The matching standard deviation.
        requires_own_normalization: Whether the tower inverts the normalization to classify colors.
            A config must then not override the mean and standard deviation.
        input_size: The size of the square that images are resized to. With None, images keep
            their aspect ratio and are padded as `model.data_preprocessor` specifies.
        extra_feature_names: The name of each of the regions' `extra_features`. Query sources check
            these names, and an export prefixes them with "object_".
    """

    embed_dims: int
    pixel_mean: Sequence[float] = IMAGENET_MEAN
    pixel_std: Sequence[float] = IMAGENET_STD
    requires_own_normalization = False
    input_size: int | None = None
    extra_feature_names: tuple[str, ...] = ()


class TextTower(Tower):
    """A text encoder, called as `tower(tokens, padding) -> TextFeatures` with (T, L) inputs.

    Attributes:
        text_dims: The number of output channels.
        tokenizer: Must truncate long texts, and pad on the right to the longest text in a batch.
        fixed_length: The length to which the tower pads every text internally, if any.
    """

    text_dims: int
    tokenizer: Tokenizer
    fixed_length: int | None = None


class PixelColorClassifier(nn.Module):
    """Maps RGB (..., 3), normalized by `mean` and `std`, to one-hot colors (..., num_colors)."""

    lookup_table: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        centers = np.arange(_NUM_BINS, dtype=np.uint8) * _BIN_WIDTH + _BIN_WIDTH // 2
        rgb_grid = np.stack(np.meshgrid(centers, centers, centers, indexing='ij'), 3)
        lookup_table = classify_pixel_colors(rgb_grid.reshape(1, -1, 3)[..., ::-1])[0]
        for name, values in {'lookup_table': lookup_table, 'mean': mean, 'std': std}.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        bins = (pixels * self.std + self.mean).round().clamp(0, 255).long() // _BIN_WIDTH
        red, green, blue = bins.unbind(-1)
        labels = self.lookup_table[(red * _NUM_BINS + green) * _NUM_BINS + blue]
        return (labels[..., None] == torch.arange(len(COLOR_NAMES), device=labels.device)).float()
