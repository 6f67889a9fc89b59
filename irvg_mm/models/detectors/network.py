"""The IR-VG network (Figure 2 of the paper): towers, fusion neck, centerpoint head and decoder.

It takes and returns only tensors. `irvg_mm.structures` defines their shapes.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from irvg_mm.models.dense_heads.mfsd_head import MFSDHead
from irvg_mm.models.dense_heads.mrcs_head import MRCSHead
from irvg_mm.models.language_models.transformers_encoder import embed_by_length_group
from irvg_mm.models.necks.adapter import TowerAdapter
from irvg_mm.models.utils.tower import ImageTower, TextTower
from irvg_mm.structures import (
    Fusion,
    ImageBuckets,
    NetworkOutput,
    PaddedImages,
    TextBatch,
    TextFeatures,
    VisualMap,
)


def encode_images(
    tower: Callable[..., VisualMap], images: PaddedImages | ImageBuckets
) -> VisualMap:
    """Run `tower` once per padded image size, and return B rows on one square grid, in order."""
    if isinstance(images, PaddedImages):
        return tower(*images).pad_to_square()
    bucket_maps = [encode_images(tower, bucket) for bucket in images.buckets]
    return VisualMap.concatenate(bucket_maps).select(images.image_indices)


class IRVGNetwork(nn.Module):
    """Runs the image tower once per image, and the other modules once per expression.

    Args:
        image_encoder: The image tower.
        text_encoder: The text tower.
        neck: The vision-language fusion (IMVF). With None, the decoder gets the unfused features.
        center_head: The centerpoint head (MRCS). With None, there are no heatmaps or heatmap loss.
        decoder: The multi-stage false-alarm sensitive decoder (MFSD).
        adapter: Projects both towers to one channel count. With None, they keep their own.
    """

    computes_unpadded_only = True  # length bucketing of texts; the benchmark baseline disables it
    _compiled_by_training_flag: Mapping[bool, Callable[..., NetworkOutput]] | None = None

    def __init__(
        self,
        *,
        image_encoder: ImageTower,
        text_encoder: TextTower,
        neck: nn.Module | None,
        center_head: MRCSHead | None,
        decoder: MFSDHead,
        adapter: TowerAdapter | None = None,
    ) -> None:
        super().__init__()
        self.image_encoder = image_encoder
        self.text_encoder = text_encoder
        self.adapter = adapter
        self.neck = neck
        self.center_head = center_head
        self.decoder = decoder

    def forward(self, images: PaddedImages | ImageBuckets, texts: TextBatch) -> NetworkOutput:
        """Ground the N expressions of `texts` in B `images`, paired by `texts.image_index`."""
        return self.ground_expressions(self.extract_image_features(images), texts)

    def extract_image_features(self, images: PaddedImages | ImageBuckets) -> VisualMap:
        """Run the image tower and the adapter on B `images`. The features are (B, H * W, C)."""
        return self.adapt_image_features(encode_images(self.image_encoder, images))

    def adapt_image_features(self, visual_map: VisualMap) -> VisualMap:
        """Apply the adapter, if any, to the image tower's output `visual_map`."""
        return visual_map if self.adapter is None else self.adapter.adapt_map(visual_map)

    def extract_text_features(self, texts: TextBatch) -> TextFeatures:
        """Run the text tower on T expressions and masked copies. The features are (T, L, C)."""
        if self.computes_unpadded_only:
            return embed_by_length_group(self.text_encoder, texts.tokens, texts.padding)
        return self.text_encoder(texts.tokens, texts.padding)

    def ground_expressions(
        self,
        visual_map: VisualMap,
        texts: TextBatch,
        text_tower_features: TextFeatures | None = None,
    ) -> NetworkOutput:
        """Run the text-dependent modules on `visual_map`, which has one row per image.

        If cached `text_tower_features` are given, the text tower is skipped.
        """
        ground = self._ground_expressions
        if self._compiled_by_training_flag is not None:
            ground = self._compiled_by_training_flag[self.training]
        return ground(visual_map, texts, text_tower_features)

    def compile_submodules(self, options: Mapping[str, Any]) -> None:
        """Apply `torch.compile` with `options` to the image tower and to `ground_expressions`."""
        self.image_encoder.compile(**options)
        # No CUDA graphs in training: each number of masked text copies would need its own graph.
        training_options: dict[str, Any] = {**options, 'mode': None}
        self._compiled_by_training_flag = {
            True: torch.compile(self._ground_expressions, **training_options),
            False: torch.compile(self._ground_expressions, **options),
        }

    def _ground_expressions(
        self, visual_map: VisualMap, texts: TextBatch, text_tower_features: TextFeatures | None
    ) -> NetworkOutput:
        visual_map = visual_map.select(texts.image_index)
        if text_tower_features is None:
            text_tower_features = self.extract_text_features(texts)
        features_with_variants = text_tower_features
        if self.adapter is not None:
            features_with_variants = self.adapter.adapt_text(text_tower_features)
        # Rows [:N] are the expressions. The rest are copies with masked words, for `center_head`.
        expression_features, text_tower_features = (
            TextFeatures(*(tensor.narrow(0, 0, texts.image_index.shape[0]) for tensor in features))
            for features in (features_with_variants, text_tower_features)
        )

        if self.neck is None:
            fusion = Fusion(visual_map.features, [expression_features.features])
        else:
            fusion = self.neck(visual_map, expression_features)
        heatmaps = None
        if self.center_head is not None and texts.heatmap_indices is not None:
            heatmaps = self.center_head(visual_map, features_with_variants, texts.heatmap_indices)
        decoder_output = self.decoder(visual_map, fusion, text_tower_features)
        return NetworkOutput(decoder_output, heatmaps, visual_map.with_features(fusion.fused_map))
