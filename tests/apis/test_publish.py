import hashlib
import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from irvg_mm import GroundingInferencer
from irvg_mm.apis.publish import publish_model
from irvg_mm.apis.train import evaluate
from irvg_mm.checkpoint.spec import create_spec
from irvg_mm.cli.main import main
from irvg_mm.errors import InputError
from irvg_mm.records import score_files

FORMAT_1_DIRECTORY = Path(__file__).parent / 'published_format_1'
IMAGE = (np.arange(60 * 80 * 3).reshape(60, 80, 3) * 7 % 256).astype(np.uint8)
TEXTS = ['the red circle', 'A square on the left', 'zebra']
SCORE_COLUMN = 4  # of `convert_to_array`


def predict_texts(model):
    return GroundingInferencer(model, device='cpu')(IMAGE, texts=TEXTS)['predictions']


def convert_to_array(predictions):
    """Return a row per prediction: the xyxy box, the score and the presence flag."""
    return np.array(
        [
            [*prediction['candidate'], prediction['score'], prediction['present']]
            for prediction in predictions
        ]
    )


def save_edited_checkpoint(checkpoint, path, edit):
    contents = torch.load(checkpoint)
    edit(contents)
    torch.save(contents, path)
    return path


def read_metafile_entries(directory):
    return yaml.safe_load((directory / 'metafile.yml').read_text())['Models']


@pytest.fixture(autouse=True)
def block_network(monkeypatch):
    def fail_on_network_use(*args, **kwargs):
        pytest.fail('the network was used')

    monkeypatch.setattr(socket, 'getaddrinfo', fail_on_network_use)
    monkeypatch.setattr(socket.socket, 'connect', fail_on_network_use)


@pytest.fixture(scope='module')
def published(checkpoint, tmp_path_factory):
    return publish_model(checkpoint, tmp_path_factory.mktemp('published') / 'tiny.pth').path


def test_published_file_predicts_like_checkpoint_under_any_name(checkpoint, published, tmp_path):
    assert published.name == f'tiny-{hashlib.sha256(published.read_bytes()).hexdigest()[:8]}.pth'
    renamed = shutil.copy(published, tmp_path / 'model.pth')
    assert predict_texts(published) == predict_texts(renamed) == predict_texts(checkpoint)
    assert 'No metrics were computed' in published.with_name('tiny.md').read_text()
    assert 'Results' not in read_metafile_entries(published.parent)[0]


def test_format_1_file_keeps_its_predictions():
    (file,) = FORMAT_1_DIRECTORY.glob('*.pth')
    expected = json.loads((FORMAT_1_DIRECTORY / 'predictions.json').read_text())
    np.testing.assert_allclose(
        convert_to_array(predict_texts(file)), convert_to_array(expected), atol=1e-3
    )


@pytest.mark.parametrize('is_renamed', [False, True])
def test_loading_rejects_truncated_or_altered_file(published, tmp_path, is_renamed):
    path, data = tmp_path / ('model.pth' if is_renamed else published.name), published.read_bytes()
    path.write_bytes(data[:-200])
    with pytest.raises(InputError, match='truncated'):
        predict_texts(path)
    weights = torch.load(published)['state_dict']['network.image_encoder.projection.weight']
    offset = data.index(weights.numpy().tobytes())
    path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
    with pytest.raises(InputError, match='altered'):
        predict_texts(path)
    for edit in (
        lambda contents: contents['meta']['spec']['model'].update(presence_threshold=0.1),
        lambda contents: contents.pop('digest'),
    ):
        with pytest.raises(InputError, match='altered'):
            predict_texts(save_edited_checkpoint(published, path, edit))


def test_loading_does_not_verify_date_in_checkpoint_name(checkpoint, tmp_path):
    assert predict_texts(shutil.copy(checkpoint, tmp_path / 'run-20250101.pth')) == predict_texts(
        checkpoint
    )


def test_publish_strips_private_data(checkpoint, tmp_path):
    def edit(contents):
        contents['meta']['finetuned_from'] = ['/secret/first.pth', 'https://h/b.pth?token=secret']
        model = contents['meta']['spec']['model']
        model['image_encoder']['pretrained'] = '/secret/detr-r101.pth'
        model['presence_threshold'] = 0.25
        contents['state_dict']['trained_on_absent'].zero_()

    path = publish_model(
        save_edited_checkpoint(checkpoint, tmp_path / 'a.pth', edit), tmp_path / 'out/m.pth'
    ).path
    for file in path.parent.iterdir():
        for private_text in ('secret', 'optimizer', str(checkpoint.parent), str(tmp_path)):
            assert private_text.encode() not in file.read_bytes()
    card = path.with_name('m.md').read_text()
    assert '`first.pth`, then `b.pth`' in card and 'does not predict presence' in card
    assert '## Leakage' in card and '`detr-r101.pth`' in card
    assert GroundingInferencer(path).model.presence_threshold == 0.25


def test_model_card_metrics_match_irvg_score(checkpoint, records_path, tmp_path, capfd):
    (tmp_path / 'about.md').write_text('Trained on *noise*.')
    options = ['--test', records_path, '--notes', tmp_path / 'about.md', '--fp16']
    assert main(list(map(str, ['publish', checkpoint, tmp_path / 'out/m.pth', *options]))) == 0
    model_path, predictions_path = capfd.readouterr().out.strip(), tmp_path / 'lines.jsonl'
    main(
        [
            'predict',
            '--input',
            str(records_path),
            '--output',
            str(predictions_path),
            '--model',
            model_path,
        ]
    )
    expected = {
        name: round(value, 2)
        for name, value in score_files(records_path, predictions_path).items()
        if value is not None
    }
    assert read_metafile_entries(tmp_path / 'out')[0]['Results'][0]['Metrics'] == expected
    card = (tmp_path / 'out/m.md').read_text()
    assert f'| `records` | 12 | 0 | 4 | {expected["acc"]:.2f} (' in card
    assert 'Trained on *noise*.' in card and 'Leakage' not in card


def test_fp16_halves_size_and_keeps_predictions(checkpoint, published, tmp_path):
    publication = publish_model(checkpoint, tmp_path, fp16=True)
    assert publication.size_bytes < 0.6 * published.stat().st_size
    np.testing.assert_allclose(
        convert_to_array(predict_texts(publication.path)),
        convert_to_array(predict_texts(published)),
        atol=0.2,
    )


def test_config_metrics_match_irvg_test(checkpoint, make_tiny_config, tmp_path):
    config = make_tiny_config(tmp_path / 'work')
    publication = publish_model(checkpoint, tmp_path, config=config)
    (evaluation,) = publication.evaluations
    assert (evaluation.name, evaluation.image_count) == ('ShapesDataset', 3)
    assert evaluation.metrics.items() <= evaluate(config, publication.path).items()


def test_publish_labels_validation_metrics_and_keeps_other_entries(checkpoint, tmp_path):
    validation = {'files': ['val.jsonl'], 'metrics': {'acc': 12.5, 'r_fad': None, 'threshold': 0.4}}
    best_path = save_edited_checkpoint(
        checkpoint,
        tmp_path / 'a.pth',
        lambda contents: contents['meta'].update(validation=validation),
    )
    (tmp_path / 'metafile.yml').write_text('Models: [{Name: other}, {Name: m, Config: m.py}]')
    publish_model(best_path, tmp_path / 'm.pth')
    card = (tmp_path / 'm.md').read_text()
    assert 'validation metrics' in card and '| `val.jsonl` | 12.50 | n/a |' in card
    (result,) = read_metafile_entries(tmp_path)[1]['Results']
    assert 'validation' in result['Dataset'] and result['Metrics'] == {'acc': 12.5}
    publish_model(checkpoint, tmp_path / 'm.pth')
    other, entry = read_metafile_entries(tmp_path)
    assert other == {'Name': 'other'} and entry['Config'] == 'm.py' and 'Results' not in entry


def test_publish_writes_nothing_on_failure(checkpoint, records_path, tmp_path):
    (tmp_path / '2.png').unlink()
    with pytest.raises(InputError, match=r'records\.jsonl:7: '):
        publish_model(checkpoint, tmp_path / 'out/m.pth', tests=[records_path])
    with pytest.raises(InputError, match='no tower can be omitted'):
        publish_model(checkpoint, tmp_path / 'out/m.pth', leave_out_frozen=True)
    assert not (tmp_path / 'out').exists()
    (tmp_path / 'm.md').write_text('user data')
    with pytest.raises(InputError, match='would overwrite an input'):
        publish_model(checkpoint, tmp_path / 'm.pth', notes=tmp_path / 'm.md')


def test_omitted_tower_is_verified_against_hub(
    make_tiny_config, build_model, bert_directory, tmp_path, monkeypatch
):
    cache, revision = tmp_path / 'hub/models--acme--bert', 'a' * 40
    snapshot = shutil.copytree(bert_directory, cache / 'snapshots' / revision)
    (cache / 'refs').mkdir()
    (cache / 'refs/main').write_text(revision)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(cache.parent))
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    tower = dict(_delete_=True, type='BertTextEncoder', pretrained='acme/bert')
    model = build_model(text_encoder=tower)
    model.init_weights()
    spec = create_spec(model, make_tiny_config(**{'model.text_encoder': tower}))
    torch.save({'meta': {'spec': spec}, 'state_dict': model.state_dict()}, tmp_path / 'a.pth')

    path = publish_model(tmp_path / 'a.pth', leave_out_frozen=True).path
    assert not any('text_encoder' in name for name in torch.load(path)['state_dict'])
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', False)
    (snapshot / 'config.json').write_text('never read')
    assert predict_texts(path) == predict_texts(tmp_path / 'a.pth')

    weights = load_file(snapshot / 'model.safetensors')
    save_file(
        {name: tensor + 1e-3 for name, tensor in weights.items()}, snapshot / 'model.safetensors'
    )
    with pytest.raises(InputError, match='acme/bert have a different SHA-256'):
        predict_texts(path)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    with pytest.raises(InputError, match='no tower can be omitted'):
        publish_model(tmp_path / 'a.pth', leave_out_frozen=True)


def test_publish_omits_both_towers_of_dual_encoder(
    make_tiny_config, build_model, save_tiny_hub_model, tmp_path, monkeypatch
):
    cache, revision = tmp_path / 'hub/models--acme--siglip', 'a' * 40
    shutil.copytree(save_tiny_hub_model('siglip'), cache / 'snapshots' / revision)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(cache.parent))
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    source = dict(_delete_=True, pretrained='acme/siglip', revision=revision)
    towers = {
        'image_encoder': dict(source, type='TransformersImageEncoder'),
        'text_encoder': dict(source, type='TransformersTextEncoder'),
    }
    model = build_model(**towers)
    model.init_weights()
    spec = create_spec(
        model, make_tiny_config(**{f'model.{key}': tower_cfg for key, tower_cfg in towers.items()})
    )
    torch.save({'meta': {'spec': spec}, 'state_dict': model.state_dict()}, tmp_path / 'a.pth')
    path = publish_model(tmp_path / 'a.pth', leave_out_frozen=True).path
    assert not any('_encoder' in name for name in torch.load(path)['state_dict'])
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', False)
    assert predict_texts(path) == predict_texts(tmp_path / 'a.pth')


def test_publish_rejects_sibling_model_as_output(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('a.pth', 'b.pth'):
        shutil.copy(checkpoint, name)
    with pytest.raises(InputError, match='are both models'):
        publish_model('a.pth', tmp_path / 'b.pth')


CONV_MODULE = dict(type='ConvModule', in_channels=1, out_channels=1, kernel_size=1)


@pytest.mark.parametrize(
    ('backbone', 'message'),
    [
        (
            CONV_MODULE | dict(padding_mode='os.mkdir', padding='marker'),
            "'os.mkdir', which is not registered",
        ),
        (
            CONV_MODULE | dict(padding_mode='KnowledgeDistillationSingleStageDetector'),
            'could run code',
        ),
        (
            CONV_MODULE | dict(act_cfg=[('type', 'os.mkdir'), ('path', 'marker')]),
            'contains a "type"',
        ),
        (dict(type='TransformersImageEncoder', pretrained='acme/vit'), 'needs either'),
        (
            dict(type='TransformersImageEncoder', architecture=dict(model_type='timm_wrapper')),
            'could fetch and run code',
        ),
        (dict(type='DDQAuxLoss', train_cfg=dict(assigner=dict(type='os.mkdir'))), 'not registered'),
        (CONV_MODULE | dict(bias=b'bytes'), 'contain a bytes'),
        (dict(type='BertTextEncoder', pretrained='acme/bert'), 'needs either'),
        (
            dict(
                type='BertTextEncoder', tokenizer=[], architecture=dict(model_type='timm_wrapper')
            ),
            'could fetch and run code',
        ),
    ],
)
def test_spec_cannot_import_or_download(checkpoint, tmp_path, monkeypatch, backbone, message):
    def edit(contents):
        contents['meta']['spec']['model']['image_encoder']['backbone'] = backbone

    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f'^a.pth: .*{message}'):
        predict_texts(save_edited_checkpoint(checkpoint, 'a.pth', edit))
    assert not Path('marker').exists()


def test_spec_drops_pretrained_of_backbone(checkpoint, tmp_path):
    def edit(contents):
        contents['meta']['spec']['model']['image_encoder']['backbone']['pretrained'] = 'missing.pth'

    model = GroundingInferencer(save_edited_checkpoint(checkpoint, tmp_path / 'a.pth', edit)).model
    assert 'missing.pth' not in str(model.towers['image'].backbone.init_cfg)


def test_center_scores_scales_odds_to_threshold_of_half(checkpoint, tmp_path):
    def calibrate(contents):
        contents['meta']['spec']['model']['presence_threshold'] = 0.8
        contents['state_dict']['trained_on_absent'].fill_(1)

    source = save_edited_checkpoint(checkpoint, tmp_path / 'calibrated.pth', calibrate)
    centered = publish_model(source, tmp_path / 'out/centered.pth', center_scores=True).path
    original_scores, centered_scores = (
        convert_to_array(predict_texts(model))[:, SCORE_COLUMN] for model in (source, centered)
    )
    expected_odds = original_scores / (1 - original_scores) / (0.8 / (1 - 0.8))
    assert centered_scores / (1 - centered_scores) == pytest.approx(expected_odds, rel=1e-4)
    assert GroundingInferencer(centered).model.presence_threshold == 0.5
