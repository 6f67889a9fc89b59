import argparse
import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from safetensors.torch import load_file
from torch import nn
from transformers import DetrConfig, DetrModel, ResNetConfig

from irvg_mm.datasets import ResizeLongSide
from irvg_mm.datasets.transforms import build_pipeline_input
from irvg_mm.errors import InputError
from irvg_mm.language.categories import COCO_CATEGORIES
from irvg_mm.models import VisualMap
from irvg_mm.records.photos import DecodedImage, read_photo

DETR = 'facebook/detr-resnet-50'
GIRAFFE_IMAGE = 'photos/images/coco_000000000025.jpg'
STD, OFFSET = 58, 2  # approximately the ImageNet normalization
RESNET = dict(type='ResNet', depth=18, base_channels=8)
SWIN = dict(type='SwinTransformer', embed_dims=4, depths=(1,) * 4, num_heads=(1,) * 4)
DILATED_ENCODER = dict(
    type='DilatedEncoder',
    out_channels=8,
    block_mid_channels=4,
    num_residual_blocks=1,
    block_dilations=[2],
)


def build_tower(**options):
    init_default_scope('mmdet')
    return MODELS.build(options)


def build_detr_tower(pretrained, depth=50, base_channels=64, **options):
    backbone = dict(type='ResNet', depth=depth, base_channels=base_channels)
    tower = build_tower(
        type='DetrImageEncoder', pretrained=pretrained, backbone=backbone, **options
    )
    tower.init_weights()
    return tower.eval()


def build_tiny_detr_tower(pretrained, depth=18, **options):
    sizes = dict(base_channels=4, embed_dims=16, num_layers=2, hidden_dims=24)
    return build_detr_tower(pretrained, depth, **sizes, **options)


def load_reference_detr():
    """Load transformers' DETR with its own ResNet, since the default backbone needs timm."""
    model = DetrModel(DetrConfig(backbone_config=ResNetConfig(out_features=['stage4']))).eval()
    tensors = load_file(hf_hub_download(DETR, 'model.safetensors'))

    def get_hub_key(key):
        if not key.startswith('backbone.'):
            return key.replace('.mlp.', '.').replace('.o_proj.', '.out_proj.')
        *_, layer, parameter_name = key.split('.')
        is_conv = layer == 'convolution'
        block = re.search(r'stages\.(\d)\.layers\.(\d)\.(?:layer\.(\d))?', key)
        prefix = f'layer{int(block[1]) + 1}.{block[2]}.' if block else ''
        if 'shortcut' in key:
            prefix += f'downsample.{0 if is_conv else 1}'
        else:
            prefix += f'{"conv" if is_conv else "bn"}{int(block[3]) + 1 if block else 1}'
        return f'backbone.conv_encoder.model.{prefix}.{parameter_name}'

    model.load_state_dict({key: tensors[f'model.{get_hub_key(key)}'] for key in model.state_dict()})
    return model


def make_original_state_dict(tower):
    """Return a state dict in the original DETR layout, and the encoder layers that it holds."""
    state_dict = tower.backbone.state_dict(prefix='backbone.0.body.')
    state_dict |= tower.projection.state_dict(prefix='input_proj.')
    layers = [nn.TransformerEncoderLayer(16, 8, 24, batch_first=True) for _ in range(2)]
    for index, layer in enumerate(layers):
        state_dict |= layer.state_dict(prefix=f'transformer.encoder.layers.{index}.')
    return state_dict | {'query_embed.weight': torch.zeros(100, 16)}, layers


@pytest.mark.parametrize(
    ('options', 'grid_shape'),
    [
        (dict(backbone=SWIN), (2, 3)),
        (dict(backbone=RESNET, neck=dict(type='ChannelMapper', out_channels=8)), (2, 3)),
        (dict(backbone=RESNET, neck=dict(type='FPN', out_channels=8, num_outs=5), level=2), (4, 6)),
        (dict(backbone=RESNET, neck=DILATED_ENCODER), (2, 3)),
    ],
)
def test_backbone_encoder_trains_all_parameters(options, grid_shape):
    tower = build_tower(type='BackboneImageEncoder', embed_dims=16, **options)
    assert not any(tensor for key, tensor in tower.state_dict().items() if 'num_batches' in key)
    visual_map = tower(torch.randn(2, 3, 64, 96), torch.tensor([[96, 64], [40, 64]]))
    assert visual_map.padding.shape == (2, *grid_shape) and visual_map.padding[1].any()
    (visual_map.features * torch.randn_like(visual_map.features)).sum().backward()
    assert [name for name, parameter in tower.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(('training', 'expected_sizes'), [(False, [2, 1]), (True, [3])])
def test_backbone_encoder_splits_batch_only_in_inference(training, expected_sizes):
    tower = build_tower(type='BackboneImageEncoder', embed_dims=16, backbone=RESNET).train(training)
    pixels, sizes = torch.randn(3, 3, 512, 400), torch.tensor([[400, 512]] * 3)
    expected, batch_sizes = tower(pixels, sizes).features, []
    tower.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    with torch.no_grad():
        torch.testing.assert_close(tower(pixels, sizes).features, expected, atol=1e-4, rtol=1e-4)
    assert batch_sizes == expected_sizes


@torch.no_grad()
def test_detr_encoder_matches_transformers_on_real_image(real_data_root, tmp_path):
    image = DecodedImage.from_array(read_photo(real_data_root / GIRAFFE_IMAGE))
    image = ResizeLongSide(size=320)(build_pipeline_input(image, []))['img']
    height, width, _ = image.shape
    pixels, mask = torch.zeros(1, 3, 320, 320), torch.zeros(1, 320, 320)
    pixels[0, :, :height, :width] = torch.from_numpy(image).flip(2).permute(2, 0, 1) / STD - OFFSET
    mask[0, :height, :width] = 1
    reference, tower = load_reference_detr(), build_detr_tower(DETR)
    expected = reference(pixels, mask).encoder_last_hidden_state
    actual = tower(pixels, torch.tensor([[width, height]]))
    assert actual.padding.any()
    difference = (actual.features - expected)[~actual.padding.flatten(1)].abs().max()
    assert difference < 1e-3

    reference.save_pretrained(tmp_path)  # the key layout of models without timm
    torch.testing.assert_close(build_detr_tower(str(tmp_path)).state_dict(), tower.state_dict())


@torch.no_grad()
def test_detr_detections_match_transformers(real_data_root):
    image = read_photo(real_data_root / GIRAFFE_IMAGE)[::2, ::2]
    pixels = torch.from_numpy(image.copy()).flip(2).permute(2, 0, 1)[None] / STD - OFFSET
    expected = load_reference_detr()(pixels).last_hidden_state
    regions = build_detr_tower(DETR, num_objects=24)(pixels, torch.tensor([[320, 213]])).regions
    assert (regions.features[0, :, None] - expected).abs().amax(2).amin(1).max() < 1e-3
    class_probs, _ = regions.extra_features
    assert COCO_CATEGORIES[class_probs[0, 0].argmax()] == 'giraffe'


def test_detr_encoder_loads_original_layout(tmp_path):
    source = build_tiny_detr_tower(None)
    state_dict, layers = make_original_state_dict(source)
    torch.save({'model': state_dict, 'args': argparse.Namespace(lr=1)}, tmp_path / 'detr.pth')
    tower = build_tiny_detr_tower(str(tmp_path / 'detr.pth'))
    torch.testing.assert_close(tower.backbone.state_dict(), source.backbone.state_dict())
    features, padding = torch.randn(1, 5, 16), torch.zeros(1, 5, dtype=torch.bool)
    torch.testing.assert_close(tower.layers[1](features, 0, padding), layers[1].eval()(features))


def test_detr_decoder_loads_original_layout(tmp_path):
    state_dict, _ = make_original_state_dict(build_tiny_detr_tower(None))
    layers = [nn.TransformerDecoderLayer(16, 8, 24, batch_first=True) for _ in range(2)]
    modules = {f'transformer.decoder.layers.{index}': layer for index, layer in enumerate(layers)}
    modules |= {'transformer.decoder.norm': nn.LayerNorm(16), 'class_embed': nn.Linear(16, 92)}
    modules |= {
        f'bbox_embed.layers.{index}': nn.Linear(16, dims) for index, dims in enumerate([16, 16, 4])
    }
    for norm in (layers[1].norm1, layers[1].norm2, layers[1].norm3):
        nn.init.normal_(norm.weight)
    for name, module in modules.items():
        state_dict |= module.state_dict(prefix=f'{name}.')
    torch.save({'model': state_dict}, tmp_path / 'detr.pth')
    layer = build_tiny_detr_tower(str(tmp_path / 'detr.pth'), num_objects=3).detector.layers[1]
    queries, memory = torch.randn(1, 3, 16), torch.randn(1, 5, 16)
    visual_map = VisualMap(memory, 0, torch.zeros(1, 5, dtype=torch.bool), None)
    torch.testing.assert_close(layer(queries, 0, visual_map), layers[1].eval()(queries, memory))


@pytest.mark.parametrize(
    ('stored_depth', 'depth', 'expected_message'), [(18, 34, 'missing'), (34, 18, 'unexpected')]
)
def test_detr_encoder_rejects_weights_of_different_depth(
    tmp_path, stored_depth, depth, expected_message
):
    state_dict, _ = make_original_state_dict(build_tiny_detr_tower(None, stored_depth))
    torch.save({'model': state_dict}, tmp_path / 'detr.pth')
    with pytest.raises(
        InputError, match=f'detr.pth: .* are {expected_message}, such as backbone.layer1.2'
    ):
        build_tiny_detr_tower(str(tmp_path / 'detr.pth'), depth)


def test_detr_encoder_reports_missing_weights_file():
    with pytest.raises(InputError, match=r'weights/detr\.pth: no such file'):
        build_tiny_detr_tower('weights/detr.pth')
