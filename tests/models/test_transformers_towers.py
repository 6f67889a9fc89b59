import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel, AutoTokenizer

from irvg_mm import GroundingInferencer
from irvg_mm.errors import InputError
from irvg_mm.models import BertTextEncoder, TransformersImageEncoder, TransformersTextEncoder
from irvg_mm.models.utils.transformers_models import register_key_translation

DUAL_ENCODERS = ['siglip', 'clip', 'owlvit', 'owlv2']
# The settings of `save_tiny_hub_model`.
IMAGE_SIZE, PATCH_SIZE, HIDDEN_SIZE, IMAGE_MEAN = 32, 8, 16, (0.5, 0.4, 0.2)
# Text lengths in tokens: SigLIP's fixed length, OWL-ViT's limit and the tower's default limit.
SIGLIP_LENGTH, OWL_MAX_TOKENS, DEFAULT_MAX_TOKENS = 64, 16, 40


def assert_all_parameters_get_gradients(tower, features):
    (features * torch.randn_like(features)).sum().backward()
    assert [name for name, parameter in tower.named_parameters() if parameter.grad is None] == []


def rebuild_from_standalone_options(tower, directory):
    rebuilt = type(tower)(pretrained=None, **tower.self_contained_options())
    rebuilt.load_state_dict(tower.read_pretrained(directory / 'model.safetensors'))
    torch.testing.assert_close(rebuilt.state_dict(), tower.state_dict(), atol=0, rtol=0)
    assert not any('_model.' in key for key in tower.state_dict())
    return rebuilt.eval()


@pytest.mark.parametrize(
    ('model_type', 'options'),
    [(model_type, {}) for model_type in ['vit', 'dinov2', *DUAL_ENCODERS]]
    + [('dinov2_with_registers', dict(use_swiglu_ffn=True))],
)
def test_image_encoder_matches_transformers(save_tiny_hub_model, model_type, options):
    directory = save_tiny_hub_model(model_type, **options)
    tower = TransformersImageEncoder(pretrained=str(directory)).eval()
    tower.init_weights()
    assert tower.input_size == IMAGE_SIZE
    assert tower.pixel_mean == pytest.approx([255 * value for value in IMAGE_MEAN])
    reference = AutoModel.from_pretrained(directory)
    pixels, num_patches = torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE), (IMAGE_SIZE // PATCH_SIZE) ** 2
    reference = getattr(reference, 'vision_model', reference)
    expected = reference(pixel_values=pixels).last_hidden_state[:, -num_patches:]
    if model_type in ('clip', 'owlvit', 'owlv2'):
        expected = reference.post_layernorm(expected)
    for encoder in (rebuild_from_standalone_options(tower, directory), tower):
        features = encoder(pixels, torch.full((2, 2), IMAGE_SIZE)).features
        torch.testing.assert_close(features, expected)
    assert_all_parameters_get_gradients(tower, features)

    grid_size = 6
    size = grid_size * PATCH_SIZE
    larger_tower = TransformersImageEncoder(pretrained=str(directory), size=size)
    visual_map = larger_tower(torch.randn(1, 3, size, size), torch.full((1, 2), size))
    assert visual_map.features.shape == (1, grid_size**2, HIDDEN_SIZE)
    assert visual_map.extent.tolist() == [[grid_size, grid_size]]


def test_image_encoder_rejects_invalid_options(save_tiny_hub_model, bert_directory):
    with pytest.raises(InputError, match='multiple of the patch size, 8'):
        TransformersImageEncoder(pretrained=str(save_tiny_hub_model('vit')), size=50)
    with pytest.raises(InputError, match="model_type is 'bert'"):
        TransformersImageEncoder(pretrained=str(bert_directory))


@pytest.mark.parametrize('model_type', DUAL_ENCODERS)
def test_text_encoder_matches_transformers_in_padded_batch(save_tiny_hub_model, model_type):
    directory = save_tiny_hub_model(model_type)
    tower = TransformersTextEncoder(pretrained=str(directory)).eval()
    tower.init_weights()
    ids = tower.tokenizer.encode('red circle').ids
    if model_type == 'siglip':
        ids += [0] * (SIGLIP_LENGTH - len(ids))
    expected = AutoModel.from_pretrained(directory).text_model(input_ids=torch.tensor([ids]))
    texts = ['Red Circle' if model_type == 'siglip' else 'red circle', 'dot ' * 99]
    for encoder in (rebuild_from_standalone_options(tower, directory), tower):
        encodings = encoder.tokenizer.encode_batch(texts)
        tokens = torch.tensor([encoding.ids for encoding in encodings])
        padding = torch.tensor([encoding.attention_mask for encoding in encodings]) == 0
        assert tokens.shape[1] == (OWL_MAX_TOKENS if 'owl' in model_type else DEFAULT_MAX_TOKENS)
        features = encoder(tokens, padding).features
        torch.testing.assert_close(features[0, :2], expected.last_hidden_state[0, :2])
    assert_all_parameters_get_gradients(tower, features)


def test_bert_encoder_averages_last_four_layers(bert_directory):
    tower = BertTextEncoder(pretrained=str(bert_directory))
    tower.init_weights()
    inputs = AutoTokenizer.from_pretrained(bert_directory)(['The red circle'], return_tensors='pt')
    assert tower.tokenizer.encode('The red circle').ids == inputs['input_ids'][0].tolist()
    outputs = AutoModel.from_pretrained(bert_directory)(**inputs, output_hidden_states=True)
    actual = tower.eval()(inputs['input_ids'], inputs['attention_mask'] == 0).features
    torch.testing.assert_close(actual, sum(outputs.hidden_states[-4:]) / 4)


def test_text_encoder_rejects_missing_weights(bert_directory, tmp_path):
    directory = shutil.copytree(bert_directory, tmp_path / 'bert')
    config_path = directory / 'config.json'
    config = json.loads(config_path.read_text())
    config['num_hidden_layers'] += 1
    config_path.write_text(json.dumps(config))
    with pytest.raises(InputError, match=r'are missing, such as encoder\.layer\.5'):
        BertTextEncoder(pretrained=str(directory)).init_weights()


def test_text_encoder_rejects_missing_tokenizer(bert_directory, tmp_path):
    shutil.copy(bert_directory / 'config.json', tmp_path)
    with pytest.raises(InputError, match='tokenizer'):
        BertTextEncoder(pretrained=str(tmp_path))


def test_key_translation_round_trips_legacy_keys():
    def build_legacy_model():
        attention = nn.ModuleDict(
            {'attention': nn.ModuleDict({'query': nn.Linear(2, 2, bias=False)})}
        )
        mlp = nn.ModuleDict({'weights_in': nn.Linear(2, 4, bias=False)})
        model = nn.ModuleDict({'layer': nn.ModuleDict({'attention': attention, 'mlp': mlp})})
        register_key_translation(model, 'dinov2')
        return nn.Sequential(model)

    source, target = build_legacy_model(), build_legacy_model()
    names = ['attention.q_proj', 'mlp.gate_proj', 'mlp.up_proj']
    assert list(source.state_dict()) == [f'0.layer.{name}.weight' for name in names]
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(list(target.parameters()), list(source.parameters()))


@pytest.mark.parametrize(
    'file_name', ['model.safetensors', 'pytorch_model.bin', 'tokenizer.json', 'config.json']
)
def test_text_tower_reports_truncated_file(bert_directory, tmp_path, file_name):
    directory = shutil.copytree(bert_directory, tmp_path / 'bert')
    if file_name.endswith('.bin'):
        torch.save(load_file(directory / 'model.safetensors'), directory / file_name)
        (directory / 'model.safetensors').unlink()
    contents = (directory / file_name).read_bytes()
    (directory / file_name).write_bytes(contents[: len(contents) // 2])
    with pytest.raises(InputError, match='bert: a file of this model is damaged'):
        BertTextEncoder(pretrained=str(directory)).init_weights()


def test_uncached_tower_reports_missing_network_when_offline(tmp_path, monkeypatch):
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path))
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    with pytest.raises(InputError, match=r'^no network: acme/bert must be fetched'):
        BertTextEncoder(pretrained='acme/bert')
    with pytest.raises(InputError, match=r'^no network: \S+/\S+ must be fetched'):
        GroundingInferencer('starter')
