"""A projection of both towers to few channels, so that the trainable modules can be small."""

from mmdet.models.layers import SinePositionalEncoding
from mmdet.registry import MODELS
from torch import nn
from torch.nn import functional as F

from irvg_mm.models.layers.geometry import CoordinateEmbedding, scale_extent
from irvg_mm.structures import TextFeatures, VisualMap


@MODELS.register_module()
class TowerAdapter(nn.Module):
    """Projects the outputs of both towers. It trains even while they are frozen.

    Args:
        embed_dims: The number of image tower channels.
        text_dims: The number of text tower channels.
        width: The number of output channels.
        pool: The kernel size and stride of average pooling over the feature map.
        dropout: The dropout probability after each projection.
    """

    def __init__(
        self, *, embed_dims: int, text_dims: int, width: int, pool: int = 1, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.width = width
        self.pool = pool
        self.image_projection, self.text_projection = (
            nn.Sequential(nn.LayerNorm(dims), nn.Linear(dims, width), nn.Dropout(dropout))
            for dims in (embed_dims, text_dims)
        )
        self.coordinate_embedding = CoordinateEmbedding(width)
        self.positional_encoding = SinePositionalEncoding(width // 2, normalize=True)

    def adapt_map(self, visual_map: VisualMap) -> VisualMap:
        """Pool the unpadded cells of `visual_map`, project them and add their coordinates."""
        valid_mask = ~visual_map.padding[:, None]
        grid = visual_map.features.transpose(1, 2).unflatten(2, valid_mask.shape[2:]) * valid_mask
        means, valid_fractions = (
            F.avg_pool2d(tensor.float(), self.pool, ceil_mode=True) for tensor in (grid, valid_mask)
        )
        pooled = (means / valid_fractions.clamp(min=1e-3)).flatten(2).transpose(1, 2)
        padding, extent = valid_fractions[:, 0] == 0, scale_extent(visual_map.extent, 1, self.pool)
        features = self.image_projection(pooled)
        features = features + self.coordinate_embedding(extent, *padding.shape[1:])
        positions = self.positional_encoding(padding).flatten(2).transpose(1, 2)
        return VisualMap(features, positions, padding, extent, visual_map.regions)

    def adapt_text(self, text_features: TextFeatures) -> TextFeatures:
        """Project `text_features` from (T, L, text_dims) to (T, L, width)."""
        return text_features._replace(features=self.text_projection(text_features.features))
