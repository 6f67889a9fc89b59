"""An image tower on an MMDetection backbone, with an optional MMDetection neck."""

from collections.abc import Sequence
from typing import Any, override

import torch
from mmdet.models.layers import SinePositionalEncoding
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from irvg_mm.errors import InputError
from irvg_mm.models.layers.geometry import CoordinateEmbedding, scale_extent
from irvg_mm.models.utils.tower import ImageTower
from irvg_mm.structures import VisualMap

_DUMMY_INPUT_SIZE = 128
_MAX_CHUNK_PIXELS = 1 << 19  # larger batches of activations no longer fit a CPU's cache


@MODELS.register_module()
class BackboneImageEncoder(ImageTower):
    """Resizes all outputs of the backbone or its neck to one grid, and projects them together.

    Args:
        backbone: An MMDetection backbone. Its `init_cfg` may name pretrained weights.
        neck: An MMDetection neck. Its `in_channels` default to the backbone's output channels, or
            to those of the last output if it takes a single number.
        level: The index of the output that sets the grid; by default the backbone's last output.
        embed_dims: The number of output channels.
        add_positions: Add a coordinate embedding to the features. Boxes are regressed from the
            features, and a backbone's carry no position.
        fold_norms: Has no effect. It is accepted because configs and stored files may set it.
        in_channels: The total number of channels before the projection. It is inferred, and only
            checked if given.
    """

    uses_all_stages = True

    def __init__(
        self,
        *,
        backbone: dict[str, Any],
        neck: dict[str, Any] | list[dict[str, Any]] | None = None,
        level: int | None = None,
        embed_dims: int = 256,
        add_positions: bool = True,
        fold_norms: bool = True,
        in_channels: int | None = None,
    ) -> None:
        super().__init__()
        self.embed_dims, self.level = embed_dims, level
        self.backbone = MODELS.build(backbone)
        dummy_pixels = torch.zeros(1, 3, _DUMMY_INPUT_SIZE, _DUMMY_INPUT_SIZE)
        stages = _run_dummy_forward(self.backbone, dummy_pixels)
        self.neck = _build_neck(neck, [stage.shape[1] for stage in stages]) if neck else None
        outputs = self._select_stages(stages)
        if self.neck is not None:
            outputs = _run_dummy_forward(self.neck, stages)
        if level is not None and not -len(outputs) <= level < len(outputs):
            raise InputError(f'level is {level}, but the image tower has {len(outputs)} outputs')
        grid_width = (stages[-1] if level is None else outputs[level]).shape[3]
        self._pool_sizes = [max(output.shape[3] // grid_width, 1) for output in outputs]
        num_channels = sum(output.shape[1] for output in outputs)
        if in_channels not in (None, num_channels):
            raise InputError(
                f'in_channels is {in_channels}, but the outputs have {num_channels} channels; '
                'remove the option'
            )
        self.projection = nn.Conv2d(num_channels, embed_dims, 1)
        self.positional_encoding = SinePositionalEncoding(embed_dims // 2, normalize=True)
        self.coordinate_embedding = CoordinateEmbedding(embed_dims) if add_positions else None

    @property
    @override
    def pretrained_parts(self) -> tuple[str, ...]:
        init_cfg = getattr(self.backbone, 'init_cfg', None) or []
        initializers = [init_cfg] if isinstance(init_cfg, dict) else init_cfg
        return ('backbone',) if any('checkpoint' in options for options in initializers) else ()

    def init_weights(self) -> None:
        """Initialize the backbone and the neck as their `init_cfg` specifies."""
        for module in (self.backbone, self.neck):
            if init_weights := getattr(module, 'init_weights', None):
                init_weights()

    @override
    def forward(self, pixels: Tensor, sizes: Tensor) -> VisualMap:
        features = self.projection(self._extract_features(pixels))
        rows, columns = features.shape[2:]
        height, width = pixels.shape[2:]
        extent_x = scale_extent(sizes[:, 0], columns, width)
        extent = torch.stack([extent_x, scale_extent(sizes[:, 1], rows, height)], dim=1)
        # As in DETR, a cell is padding if its top left pixel is.
        padded_columns = torch.arange(columns, device=pixels.device) >= extent[:, :1]
        padded_rows = torch.arange(rows, device=pixels.device) >= extent[:, 1:]
        padding = padded_rows[:, :, None] | padded_columns[:, None, :]

        positions = self.positional_encoding(padding).flatten(2).transpose(1, 2)
        features = features.flatten(2).transpose(1, 2)
        if self.coordinate_embedding is not None:
            features = features + self.coordinate_embedding(extent, rows, columns)
        features = features.masked_fill(padding.flatten(1)[..., None], 0)
        return VisualMap(features, positions, padding, extent)

    def _select_stages(self, stages: Sequence[Tensor]) -> Sequence[Tensor]:
        return stages if self.uses_all_stages else stages[-1:]

    def _run_backbone(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Split the batch into chunks in CPU inference, where that is faster."""
        is_inference = not (self.backbone.training or torch.is_grad_enabled())
        if torch.compiler.is_compiling() or not (is_inference and pixels.is_cpu):
            return _convert_to_tuple(self.backbone(pixels))
        chunks = pixels.split(max(_MAX_CHUNK_PIXELS // pixels[0, 0].numel(), 1))
        outputs = [_convert_to_tuple(self.backbone(chunk)) for chunk in chunks]
        if len(outputs) == 1:
            return outputs[0]
        return tuple(map(torch.cat, zip(*outputs, strict=True)))

    def _extract_features(self, pixels: Tensor) -> Tensor:
        stages = self._run_backbone(pixels)
        outputs = self._select_stages(stages)
        if self.neck is not None:
            outputs = _convert_to_tuple(self.neck(stages))
        if len(outputs) == 1:
            return outputs[0]
        grid_shape = (stages[-1] if self.level is None else outputs[self.level]).shape[2:]
        resized = [
            F.interpolate(F.avg_pool2d(output, size, ceil_mode=True), grid_shape, mode='bilinear')
            for output, size in zip(outputs, self._pool_sizes, strict=True)
        ]
        return torch.cat(resized, dim=1)


def _build_neck(options: dict[str, Any] | list[dict[str, Any]], channels: list[int]) -> nn.Module:
    """Build a neck with a list of `channels`, or with the last one if it rejects a list."""
    try:
        return MODELS.build(options, default_args={'in_channels': channels})
    except TypeError:
        return MODELS.build(options, default_args={'in_channels': channels[-1]})


def _convert_to_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@torch.no_grad()
def _run_dummy_forward(module: nn.Module, inputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Run `module` without updating BatchNorm statistics. Calling `train()` would freeze stages."""
    training_modules = [submodule for submodule in module.modules() if submodule.training]
    for submodule in training_modules:
        submodule.training = False
    outputs = _convert_to_tuple(module(inputs))
    for submodule in training_modules:
        submodule.training = True
    return outputs
