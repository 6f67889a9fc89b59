"""Files written by earlier releases must keep their predictions, and their runs must resume.

This directory holds format 1 files of commit 13d7c1b. `open_vocabulary/` holds format 2 files of
commit e1218be: the starter's architecture and a fine-tuned model, on the tiny random towers in
`open_vocabulary/hub/`, which is a Hugging Face cache directory. The `*_hub-*.pth` files omit those
towers. Each `predictions.json` holds the output of the commit that wrote the files.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from irvg_mm import GroundingInferencer
from irvg_mm.apis.exporting import export_model
from irvg_mm.cli.main import main

FORMAT_1_DIRECTORY = Path(__file__).parent
FORMAT_1_PREDICTIONS = json.loads((FORMAT_1_DIRECTORY / 'predictions.json').read_text())
FORMAT_1_IMAGE = (np.arange(60 * 80 * 3).reshape(60, 80, 3) * 7 % 256).astype(np.uint8)
FORMAT_1_TEXTS = ['the red circle', 'A square on the left', 'zebra']

FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY / 'open_vocabulary'
FORMAT_2_PREDICTIONS = json.loads((FORMAT_2_DIRECTORY / 'predictions.json').read_text())
FORMAT_2_TEXTS = [
    'the leftmost red circle',
    'both circles',
    'the green square',
    'all circles on the left of the square',
    'a zebra',
]


def predict_format_1(*model_paths):
    inferencer = GroundingInferencer(*model_paths, device='cpu')
    predictions = inferencer(FORMAT_1_IMAGE, texts=FORMAT_1_TEXTS)['predictions']
    return [
        [*prediction['candidate'], prediction['score'], prediction['present']]
        for prediction in predictions
    ]


def predict_format_2(*model_paths):
    """Predict at threshold 0, which reports plurals, and at 1, which reports unmatched words."""
    inferencer, predictions = GroundingInferencer(*model_paths, device='cpu'), []
    for threshold in (0, 1):
        inferencer.model.presence_threshold = threshold
        output = inferencer('data/0.png', texts=FORMAT_2_TEXTS, top_k=1)
        predictions += output['predictions']
    return [
        {key: value for key, value in prediction.items() if key != 'image'}
        for prediction in predictions
    ]


def approximate_floats(value, tolerance):
    """Wrap every float of the nested JSON `value` in `pytest.approx`."""
    if isinstance(value, dict):
        return {key: approximate_floats(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [approximate_floats(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


@pytest.fixture
def format_2_workspace(tmp_path, monkeypatch):
    """Run offline in a copy of the format 2 directory, to which the stored paths are relative."""
    workspace = shutil.copytree(FORMAT_2_DIRECTORY, tmp_path / 'workspace')
    monkeypatch.chdir(workspace)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(workspace / 'hub'))
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    return workspace


@pytest.mark.parametrize(
    'name', [name for name in FORMAT_1_PREDICTIONS if (FORMAT_1_DIRECTORY / name).exists()]
)
def test_format_1_model_keeps_predictions(name):
    actual = predict_format_1(FORMAT_1_DIRECTORY / name)
    np.testing.assert_allclose(actual, FORMAT_1_PREDICTIONS[name], atol=1e-3)


@pytest.mark.parametrize('architecture', ['paper', 'plus'])
def test_format_1_checkpoint_matches_config_and_publishes(architecture, tmp_path):
    checkpoint_path = FORMAT_1_DIRECTORY / f'{architecture}_epoch_1.pth'
    config_path = FORMAT_1_DIRECTORY / f'{architecture}.py'
    assert main(['publish', str(checkpoint_path), str(tmp_path / 'new.pth')]) == 0
    expected = FORMAT_1_PREDICTIONS[checkpoint_path.name]
    for model_paths in ([config_path, checkpoint_path], tmp_path.glob('new-*.pth')):
        np.testing.assert_allclose(predict_format_1(*model_paths), expected, atol=1e-3)


@pytest.mark.parametrize('architecture', ['paper', 'plus'])
def test_format_1_resumed_run_matches_uninterrupted_run(architecture, tmp_path, monkeypatch):
    # oneDNN overruns a buffer in the gradient of a strided 1x1 convolution of under 8 channels.
    monkeypatch.setattr('torch.backends.mkldnn.enabled', False)
    checkpoint_name = f'{architecture}_epoch_1.pth'
    shutil.copy(FORMAT_1_DIRECTORY / checkpoint_name, tmp_path / 'epoch_1.pth')
    config_path = FORMAT_1_DIRECTORY / f'{architecture}.py'
    assert main(['train', str(config_path), '--work-dir', str(tmp_path), '--resume']) == 0
    expected = FORMAT_1_PREDICTIONS[f'{architecture} after epoch 2']
    assert np.abs(np.subtract(expected, FORMAT_1_PREDICTIONS[checkpoint_name])).max() > 1
    np.testing.assert_allclose(predict_format_1(tmp_path / 'epoch_2.pth'), expected, atol=0.05)


@pytest.mark.parametrize(
    'name', [name for name in FORMAT_2_PREDICTIONS if not name.endswith('after epoch 2')]
)
def test_format_2_model_keeps_predictions(name, format_2_workspace):
    assert predict_format_2(name) == approximate_floats(FORMAT_2_PREDICTIONS[name], 1e-3)


@pytest.mark.parametrize('architecture', ['starter', 'finetuned'])
def test_format_2_checkpoint_matches_config_and_publishes(architecture, format_2_workspace):
    checkpoint_name = f'{architecture}_epoch_1.pth'
    assert main(['publish', checkpoint_name, 'published/new.pth', '--leave-out-frozen']) == 0
    expected = approximate_floats(FORMAT_2_PREDICTIONS[checkpoint_name], 1e-3)
    assert predict_format_2(f'{architecture}.py', checkpoint_name) == expected
    assert predict_format_2(*format_2_workspace.glob('published/new-*.pth')) == expected


@pytest.mark.parametrize('architecture', ['starter', 'finetuned'])
def test_format_2_resumed_run_matches_uninterrupted_run(architecture, format_2_workspace):
    checkpoint_name = f'{architecture}_epoch_1.pth'
    Path('run').mkdir()
    shutil.copy(checkpoint_name, 'run/epoch_1.pth')
    assert main(['train', f'{architecture}.py', '--work-dir', 'run', '--resume']) == 0
    expected = approximate_floats(FORMAT_2_PREDICTIONS[f'{architecture} after epoch 2'], 0.02)
    assert expected != FORMAT_2_PREDICTIONS[checkpoint_name]
    assert predict_format_2('run/epoch_2.pth') == expected


def test_export_of_finetuned_model_keeps_predictions(format_2_workspace):
    """The position rules reach logits at which `log(sigmoid(x))` is -inf in ONNX Runtime."""
    pytest.importorskip('onnxruntime')
    name = 'finetuned_epoch_1.pth'
    directory = export_model(name, 'export', runtime='onnxruntime')
    assert predict_format_2(directory) == approximate_floats(FORMAT_2_PREDICTIONS[name], 1e-3)
