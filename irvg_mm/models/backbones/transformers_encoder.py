"""An image tower on a transformers vision model."""

from typing import Any, override

import torch
from mmdet.models.layers import SinePositionalEncoding
from mmdet.registry import MODELS
from torch import Tensor

from irvg_mm.errors import InputError
from irvg_mm.models.utils.tower import ImageTower
from irvg_mm.models.utils.transformers_models import (
    VISION_MODELS,
    TransformersTower,
    build_config,
    build_model,
    filter_safe_settings,
    read_config,
)
from irvg_mm.models.utils.weights import translate_hub_errors
from irvg_mm.structures import Regions, VisualMap


@MODELS.register_module()
class TransformersImageEncoder(TransformersTower, ImageTower):
    """Returns the patch tokens of DINOv2, SigLIP, CLIP, OWL-ViT or ViT, after the final LayerNorm.

    It adds no parameters, so all of it can be frozen, cached and omitted from a published file.

    Args:
        pretrained: A hub name or a directory, possibly of a dual encoder. It is required, so that
            random initialization is always explicit: None, together with `architecture`.
        size: The size of the square that images are resized to; by default the model's.
        revision: The hub commit of `pretrained`.
        architecture: A transformers config with `model_type`; by default that of `pretrained`.
        preprocessor: `size`, and `mean` and `std` on a scale of 0 to 255. The defaults are those
            of `pretrained`, or else the architecture's size and the ImageNet statistics.
    """

    stored_options: tuple[str, ...] = ('architecture', 'preprocessor')
    display_name = 'image tower'
    input_size: int

    def __init__(
        self,
        *,
        pretrained: str | None,
        size: int | None = None,
        revision: str | None = None,
        architecture: dict[str, Any] | None = None,
        preprocessor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.pretrained, self.revision = pretrained, revision
        if architecture is None:
            if pretrained is None:
                raise InputError('the image tower needs either `pretrained` or `architecture`')
            architecture = read_config(pretrained, 'vision', revision).to_dict()
        if (model_type := architecture.get('model_type')) not in VISION_MODELS:
            raise InputError(
                f'{pretrained or "architecture"}: model_type is {model_type!r}; for the image '
                f'tower it must be one of {", ".join(VISION_MODELS)}'
            )
        config = build_config(architecture)
        if preprocessor is None and pretrained is not None:
            preprocessor = _read_preprocessor_config(pretrained, revision)
        defaults = {'size': config.image_size, 'mean': self.pixel_mean, 'std': self.pixel_std}
        self.preprocessor = defaults | dict(preprocessor or {})
        self.pixel_mean, self.pixel_std = self.preprocessor['mean'], self.preprocessor['std']
        patch_size = config.patch_size
        if size is not None and (
            not isinstance(size, int) or size < patch_size or size % patch_size
        ):
            raise InputError(
                f'size is {size!r}; it must be a multiple of the patch size, {patch_size}'
            )
        # The default size of some models is not a multiple of their patch size.
        self.grid_size: int = (size or self.preprocessor['size']) // patch_size
        self.input_size = self.grid_size * patch_size
        self.embed_dims = config.hidden_size
        self.model = build_model(config)
        # Unused parameters would get no gradient, which DistributedDataParallel rejects.
        self.model.pooler = self.model.embeddings.mask_token = None
        self.model.head = getattr(self.model, 'head', None) if self.loads_heads else None
        self.model.use_head = False
        self.positional_encoding = SinePositionalEncoding(self.embed_dims // 2, normalize=True)

    @override
    def self_contained_options(self) -> dict[str, Any]:
        architecture = filter_safe_settings(self.model.config.to_dict())
        return {'architecture': architecture, 'preprocessor': dict(self.preprocessor)}

    @override
    def forward(self, pixels: Tensor, sizes: Tensor) -> VisualMap:
        # Class and register tokens precede the patch tokens.
        return self.build_visual_map(self.encode_tokens(pixels)[:, -(self.grid_size**2) :], sizes)

    def encode_tokens(self, pixels: Tensor) -> Tensor:
        """Return all tokens (B, num_tokens, C) of `pixels` (B, 3, input_size, input_size)."""
        config, options = self.model.config, {}
        if self.input_size != config.image_size and not config.model_type.startswith('dinov2'):
            options['interpolate_pos_encoding'] = True  # DINOv2 always interpolates
        features = self.model(pixel_values=pixels, **options).last_hidden_state
        if config.model_type.startswith(('clip', 'owl')):  # they normalize only the class token
            return self.model.post_layernorm(features)
        return features

    def build_visual_map(
        self, features: Tensor, sizes: Tensor, regions: Regions | None = None
    ) -> VisualMap:
        """Wrap patch `features` (B, grid_size ** 2, C) in a map without padding."""
        grid_shape = sizes.shape[0], self.grid_size, self.grid_size
        padding = sizes.new_zeros(grid_shape, dtype=torch.bool)
        positions = self.positional_encoding(padding).flatten(2).transpose(1, 2)
        extent = sizes.float() / self.model.config.patch_size
        return VisualMap(features, positions, padding, extent, regions)


def _read_preprocessor_config(source: str, revision: str | None) -> dict[str, Any]:
    """Read only the settings, because transformers' image processors need torchvision."""
    from transformers.image_processing_base import ImageProcessingMixin

    with translate_hub_errors(source):
        settings, _ = ImageProcessingMixin.get_image_processor_dict(source, revision=revision)
        if not settings.get('do_normalize', True):
            settings |= {'image_mean': [0.0] * 3, 'image_std': [1.0] * 3}
        config: dict[str, Any] = {
            key: [255 * value for value in settings[f'image_{key}']] for key in ('mean', 'std')
        }
    if size := settings.get('crop_size' if settings.get('do_center_crop') else 'size'):
        lengths = size.values() if isinstance(size, dict) else size
        config['size'] = size if isinstance(size, int) else min(filter(None, lengths))
    return config
