"""IR-VG with the interface of an MMDetection detector."""

from functools import partial
from typing import Any, Self, cast, override

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.utils import ConfigType
from mmengine.model import BaseModel, BaseModule
from torch import Tensor, nn

from irvg_mm.errors import InputError
from irvg_mm.models.dense_heads.mfsd_head import MFSDHead
from irvg_mm.models.detectors.network import IRVGNetwork
from irvg_mm.models.detectors.postprocess import predict_expressions
from irvg_mm.models.query_generators.query_source import QuerySource
from irvg_mm.models.utils.device import disable_cudnn_attention
from irvg_mm.models.utils.feature_cache import (
    DiskImageFeatureCache,
    LRUImageFeatureCache,
    TextFeatureCache,
)
from irvg_mm.records.metrics import check_threshold
from irvg_mm.structures import (
    Batch,
    NetworkOutput,
    PredictionTensors,
    Targets,
    TextBatch,
    VisualMap,
)


@MODELS.register_module()
class IRVG(BaseModel):
    """Iterative robust visual grounding.

    The neck and the heads receive `embed_dims` and `text_dims` from the towers or the adapter.
    `init_weights()`, which the runner calls, loads the pretrained weights of the towers.

    Args:
        data_preprocessor: The config of a `GroundingDataPreprocessor`.
        image_encoder: The config of an `ImageTower`.
        text_encoder: The config of a `TextTower`.
        neck: The config of the fusion neck (IMVF), or None to decode unfused features.
        center_head: The config of the centerpoint head (MRCS), or None to omit its loss.
        decoder: The config of the decoder (MFSD).
        adapter: The config of a projection of both towers to one channel count, or None.
        presence_threshold: The minimum `score` of a present target. The default is the value
            stored with the weights, or else 0.5.

    Attributes:
        trained_on_absent: Positive once a training batch has had an absent target. It is a float,
            so that it survives an exponential moving average of the buffers.
    """

    trained_on_absent: Tensor
    uses_cuda_graphs = False
    # Set by `FeatureCacheHook` while a tower is frozen.
    image_cache: DiskImageFeatureCache | None = None
    text_cache: TextFeatureCache | None = None

    def __init__(
        self,
        *,
        data_preprocessor: ConfigType,
        image_encoder: ConfigType,
        text_encoder: ConfigType,
        neck: ConfigType | None,
        center_head: ConfigType | None,
        decoder: ConfigType,
        adapter: ConfigType | None = None,
        presence_threshold: float | None = None,
    ) -> None:
        image_tower, text_tower = MODELS.build(image_encoder), MODELS.build(text_encoder)
        if image_tower.requires_own_normalization and {'mean', 'std'} & data_preprocessor.keys():
            raise InputError(
                f'this {type(image_tower).__name__} needs its own mean and std; remove them from '
                'model.data_preprocessor'
            )
        preprocessor_defaults = {
            'tokenizer': text_tower.tokenizer,
            'mean': image_tower.pixel_mean,
            'std': image_tower.pixel_std,
            'stretch_to': image_tower.input_size,
        }
        super().__init__(MODELS.build(data_preprocessor, default_args=preprocessor_defaults))
        dims = {'embed_dims': image_tower.embed_dims, 'text_dims': text_tower.text_dims}
        adapter_module = MODELS.build(adapter, default_args=dims) if adapter else None
        if adapter_module is not None:
            decoder = {'word_dims': text_tower.text_dims, **decoder}
            dims = dict.fromkeys(dims, adapter_module.width)
        self.network = IRVGNetwork(
            adapter=adapter_module,
            image_encoder=image_tower,
            text_encoder=text_tower,
            neck=MODELS.build(neck, default_args=dims) if neck else None,
            center_head=MODELS.build(center_head, default_args=dims) if center_head else None,
            decoder=MODELS.build(decoder, default_args=dims),
        )
        if presence_threshold is not None:
            check_threshold(presence_threshold, 'presence_threshold')
        self.presence_threshold = 0.5 if presence_threshold is None else presence_threshold
        self.frozen_towers: tuple[str, ...] = ()
        self.register_buffer('trained_on_absent', torch.zeros(()))
        for source in self.query_sources:
            source.check_image_tower(image_tower)
            self.data_preprocessor.marks_edited_tokens |= source.needs_edited_tokens

    @property
    def judges_presence(self) -> bool:
        """Whether the model was trained on absent targets. If not, every score is 1."""
        return bool(self.trained_on_absent > 0)

    @property
    def several_targets(self) -> bool:
        """Whether the model can predict more than one box per expression."""
        decoder = self.network.decoder
        return isinstance(decoder, MFSDHead) and decoder.plural_head is not None

    @property
    def query_sources(self) -> list[QuerySource]:
        """The query sources of the decoder."""
        modules = self.network.decoder.modules()
        return [module for module in modules if isinstance(module, QuerySource)]

    @property
    def towers(self) -> dict[str, Any]:
        """The 'image' tower and the 'text' tower."""
        return {'image': self.network.image_encoder, 'text': self.network.text_encoder}

    @property
    def training_tower(self) -> nn.Module:
        """The part of the image tower that the loss needs, whose outputs are cached."""
        return self.network.image_encoder

    def shift_presence_logit(self, offset: float) -> None:
        """Add `offset` to the decoder's presence logits, in place."""
        if not isinstance(self.network.decoder, MFSDHead):
            raise InputError('shifting the presence logit needs an MFSDHead as model.decoder')
        self.network.decoder.shift_presence_logit(offset)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_towers:
            self.towers[name].eval()
        if self.data_preprocessor.bucket_step and any(
            isinstance(module, nn.SyncBatchNorm) and module.training
            for module in self.network.image_encoder.modules()
        ):
            raise InputError(
                'SyncBN needs the same number of image tower passes on every rank; set '
                'model.data_preprocessor.bucket_step=None'
            )
        return self

    @override
    def init_weights(self) -> None:
        # BaseModule's recursion would also call the transformers method of the same name.
        for module in self.network.children():
            if hasattr(module, 'init_weights') and not getattr(module, 'is_init', False):
                cast(BaseModule, module).init_weights()
        for source in self.query_sources:
            source.init_from_text_tower(self.network.text_encoder)

    @override
    def forward(
        self,
        inputs: Batch,
        data_samples: list[DetDataSample] | None = None,
        mode: str = 'tensor',
        targets: Targets | None = None,
    ) -> dict[str, Tensor] | list[DetDataSample] | NetworkOutput:
        """Process the preprocessor's output. `mode` is 'loss', 'predict' or 'tensor'."""
        if mode == 'loss' and targets is not None:
            return self.loss(inputs, targets)
        if mode == 'predict' and data_samples is not None:
            return self.predict(inputs, data_samples)
        if mode == 'tensor':
            return self._forward(inputs)
        raise ValueError(f'mode={mode!r} is unknown, or needs `targets` or `data_samples`')

    def loss(self, batch: Batch, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted terms of the paper's equation 3 for `batch`."""
        decoder_output, heatmaps, _ = self._forward(batch)
        self.trained_on_absent.masked_fill_(targets.any_absent, 1)
        with torch.autocast(targets.boxes.device.type, enabled=False):
            losses = self.network.decoder.loss(decoder_output, targets)
            if heatmaps is not None and self.network.center_head is not None:
                losses |= self.network.center_head.loss(heatmaps, targets)
        return losses

    @disable_cudnn_attention()
    def predict(
        self,
        batch: Batch,
        samples: list[DetDataSample],
        with_heatmaps: bool = False,
        image_cache: LRUImageFeatureCache | None = None,
        text_cache: TextFeatureCache | None = None,
    ) -> list[DetDataSample]:
        """Return one sample per expression, with `pred_instances` in original image pixels.

        Args:
            batch: The preprocessed inputs.
            samples: One input sample per image.
            with_heatmaps: Whether to add the center heatmap and the fusion map to the results.
            image_cache: A cache of image tower outputs, to use instead of `self.image_cache`.
            text_cache: A cache of text tower outputs.
        """
        self._begin_cuda_graph_step()
        visual_map = self._get_image_features(batch, image_cache or self.image_cache)
        return predict_expressions(
            partial(self.predict_tensors, visual_map, text_cache=text_cache),
            batch.texts,
            samples,
            self.presence_threshold,
            self.data_preprocessor.tokenizer,
            with_heatmaps=with_heatmaps,
            pad_shapes=self.uses_cuda_graphs,
        )

    def predict_tensors(
        self, visual_map: VisualMap, texts: TextBatch, text_cache: TextFeatureCache | None = None
    ) -> tuple[PredictionTensors, NetworkOutput]:
        """Predict normalized cxcywh boxes and scores for N `texts`, from B rows of `visual_map`."""
        text_tower_features = text_cache.embed_texts(texts) if text_cache else None
        outputs = self.network.ground_expressions(visual_map, texts, text_tower_features)
        predictions = self.network.decoder.predict(outputs.decoder_output)
        if not self.judges_presence:
            predictions = predictions._replace(scores=torch.ones_like(predictions.scores))
        return predictions, outputs

    def compile_network(self, options: bool | dict[str, Any] = True) -> None:
        """Compile the network with the `torch.compile` `options`, keeping the state dict keys.

        The losses, the optimizer and bucketing stay eager, since they branch on the data.
        """
        options = options if isinstance(options, dict) else {}
        self.network.compile_submodules(options)
        self.uses_cuda_graphs = options.get('mode') in ('reduce-overhead', 'max-autotune')

    def _begin_cuda_graph_step(self) -> None:
        """Let the CUDA graphs reuse their memory. By default, each graph counts as a new step."""
        if not self.uses_cuda_graphs:
            return
        # Accumulated gradients are stored in that memory, and would be overwritten.
        with torch.inference_mode(False):
            for parameter in self.network.image_encoder.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()

    @disable_cudnn_attention()
    def _forward(self, batch: Batch) -> NetworkOutput:
        self._begin_cuda_graph_step()
        text_cache = self.text_cache if self.training else None
        text_tower_features = text_cache.embed_batch(batch) if text_cache else None
        visual_map = self._get_image_features(batch, self.image_cache)
        return self.network.ground_expressions(visual_map, batch.texts, text_tower_features)

    def _get_image_features(
        self, batch: Batch, cache: DiskImageFeatureCache | LRUImageFeatureCache | None
    ) -> VisualMap:
        pad_images = self.data_preprocessor.pad_images
        if cache is None:
            return self.network.extract_image_features(pad_images(batch.images))
        return self.network.adapt_image_features(cache.get_features(batch, pad_images))
