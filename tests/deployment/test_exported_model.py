import gc
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from irvg_mm import GroundingInferencer
from irvg_mm.apis.exporting import export_model
from irvg_mm.apis.model_zoo import load_model
from irvg_mm.cli.main import main
from irvg_mm.deployment.exported_model import ExportedModel
from irvg_mm.deployment.runtimes import RUNTIMES
from irvg_mm.errors import InputError

TEXTS = ['dot', 'the red circle on the left of the large blue square', 'a dot ' * 30]
parametrize_runtime = pytest.mark.parametrize('runtime', RUNTIMES)


def make_image(width, height):
    return np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)


def update_manifest(directory, **changes):
    path = directory / 'export.json'
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace_image_graph(directory, contents):
    """Replace `image.onnx`, and update its checksum in the manifest."""
    (directory / 'image.onnx').write_bytes(contents)
    hashes = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.glob('*.onnx')
    }
    update_manifest(directory, sha256=hashes)


@parametrize_runtime
@pytest.mark.parametrize('fixture_name', ['irvg_export', 'irvg_plus_export'])
def test_export_matches_pytorch_in_every_bucket(fixture_name, runtime, request):
    checkpoint, directory = request.getfixturevalue(fixture_name)
    is_multi_target = fixture_name == 'irvg_plus_export'
    reference = GroundingInferencer(checkpoint)
    exported = GroundingInferencer(directory, runtime=runtime)
    sizes = [(600, 150), (601, 350), (602, 600), (350, 603), (150, 604), (605, 160), (606, 170)]
    images = [make_image(*size) for size in sizes]
    for inputs, texts, batch_size in [
        (images, [TEXTS] * len(images), len(images)),
        (make_image(607, 400), TEXTS[0], 1),
    ]:
        # A prediction lists its boxes only if the target is predicted present.
        options = dict(texts=texts, pred_score_thr=0 if is_multi_target else None)
        expected_predictions = reference(inputs, batch_size, **options)['predictions']
        actual_predictions = exported(inputs, batch_size, **options)['predictions']
        for expected, actual in zip(expected_predictions, actual_predictions, strict=True):
            np.testing.assert_allclose(actual['candidate'], expected['candidate'], atol=0.1)
            assert actual['score'] == pytest.approx(expected['score'], abs=1e-4)
            assert (actual['present'], actual.keys()) == (expected['present'], expected.keys())
            if is_multi_target:
                assert len(expected['boxes']) > 1
                np.testing.assert_allclose(actual['scores'], expected['scores'], atol=1e-4)
                np.testing.assert_allclose(actual['boxes'], expected['boxes'], atol=0.1)
    assert exported.model.presence_threshold == reference.model.presence_threshold
    assert exported.model.judges_presence == reference.model.judges_presence


@parametrize_runtime
def test_format_1_export_reproduces_stored_prediction(repository_root, runtime):
    released_directory = repository_root / 'tests/released'
    pixels = (np.arange(60 * 80 * 3).reshape(60, 80, 3) * 7 % 256).astype(np.uint8)
    inferencer = GroundingInferencer(released_directory / 'export', runtime=runtime)
    [prediction] = inferencer(pixels, texts='the red circle')['predictions']
    expected = json.loads((released_directory / 'predictions.json').read_text())['export'][0]
    box_and_score = [*prediction['candidate'], prediction['score']]
    assert box_and_score == pytest.approx(expected[: len(box_and_score)], abs=1e-3)


@parametrize_runtime
def test_session_is_thread_safe(irvg_export, runtime):
    model = ExportedModel(irvg_export.directory, runtime=runtime)
    inputs = [(torch.randn(1, 3, 96, 96), torch.tensor([[96, 96]])) for _ in range(16)]
    expected = [model.extract_image_features(*pair).features.clone() for pair in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda pair: model.extract_image_features(*pair).features, inputs))
    torch.testing.assert_close(actual, expected)


@parametrize_runtime
def test_session_uses_and_restores_torch_thread_count(irvg_export, runtime):
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count := 3 if runtime == 'onnxruntime' else 1)
    try:
        inferencer = GroundingInferencer(irvg_export.directory, runtime=runtime)
        inferencer(make_image(90, 60), texts='dot')
        assert torch.get_num_threads() == thread_count
    finally:
        torch.set_num_threads(original_count)
    session = inferencer.model.image_session
    if runtime == 'openvino':
        assert session._compiled_model.get_property('INFERENCE_NUM_THREADS') == thread_count
    else:
        assert session._session.get_session_options().intra_op_num_threads == thread_count


def test_openvino_is_default_runtime_if_installed(irvg_export, monkeypatch):
    assert ExportedModel(irvg_export.directory).runtime == 'openvino'
    monkeypatch.setitem(sys.modules, 'openvino', None)
    assert ExportedModel(irvg_export.directory).runtime == 'onnxruntime'


def test_openvino_session_deletion_keeps_signal_handling_intact(repository_root):
    model = ExportedModel(repository_root / 'tests/released/export', runtime='openvino')
    del model.image_session
    gc.collect()
    del model.expression_session
    gc.collect()
    received = []
    previous_handler = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous_handler)
    assert received == [signal.SIGUSR1]


def test_openvino_telemetry_is_disabled(tmp_path):
    """Enabled telemetry would write a client ID to $HOME. The sender is stubbed in either case."""
    script = (
        'from openvino_telemetry.utils.sender import TelemetrySender as S; S.send = print; '
        'from irvg_mm.deployment.runtimes import select_runtime; select_runtime(None); '
        'import openvino'
    )
    env = {'HOME': str(tmp_path), 'PATH': os.environ['PATH']}
    result = subprocess.run(
        [sys.executable, '-c', script], env=env, capture_output=True, check=True
    )
    assert not result.stdout and not any(tmp_path.iterdir())


def test_predict_runs_export_without_transformers(irvg_export, records_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, 'transformers', None)
    arguments = ['--input', str(records_path), '--model', str(irvg_export.directory), '--json']
    assert main(['predict', *arguments]) == 0
    output = capsys.readouterr()
    assert [json.loads(line)['score'] for line in output.out.splitlines()] == [1] * 12
    assert 'does not predict presence' in output.err


def test_export_skips_image_graph_for_cached_image(irvg_export):
    inferencer = GroundingInferencer(irvg_export.directory)
    expected = inferencer(make_image(90, 60), texts='dot')
    inferencer.model.image_session = None
    assert inferencer(make_image(90, 60), texts='dot') == expected


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(amp=True), 'does not support amp'),
        (dict(compile={}), 'does not support compile'),
        (dict(weights='starter'), 'does not support weights'),
        (dict(device='mps'), 'runs on cpu or cuda'),
        (dict(device='cuda:1'), 'install onnxruntime-gpu'),
        (dict(device='cuda', runtime='openvino'), 'openvino runs on cpu'),
        (dict(runtime='tensorrt'), 'must be onnxruntime or openvino'),
    ],
)
def test_export_rejects_unsupported_option(irvg_export, options, message, monkeypatch):
    monkeypatch.setattr('onnxruntime.get_available_providers', lambda: ['CPUExecutionProvider'])
    with pytest.raises(InputError, match=message):
        GroundingInferencer(irvg_export.directory, **options)


def test_export_rejects_heatmaps_before_reading_records(irvg_export, tmp_path):
    with pytest.raises(InputError, match='no heatmaps'):
        GroundingInferencer(irvg_export.directory).stream([None], heatmaps=True, out_dir=tmp_path)


def test_export_and_checkpoint_are_not_interchangeable(irvg_export):
    with pytest.raises(InputError, match='an export only predicts'):
        load_model(irvg_export.directory)
    with pytest.raises(InputError, match='pass its directory'):
        GroundingInferencer(irvg_export.directory / 'image.onnx')
    with pytest.raises(InputError, match='runtime requires a directory'):
        GroundingInferencer(irvg_export.checkpoint, runtime='openvino')


def test_missing_runtime_error_names_pip_extra(irvg_export, tmp_path, monkeypatch):
    for runtime in RUNTIMES:
        monkeypatch.setitem(sys.modules, runtime, None)
    with pytest.raises(InputError, match=r'require openvino: pip install ".\[openvino\]"'):
        GroundingInferencer(irvg_export.directory, runtime='openvino')
    message = r'require onnxruntime: pip install ".\[onnx\]"'
    with pytest.raises(InputError, match=message):
        export_model(irvg_export.checkpoint, tmp_path)
    with pytest.raises(InputError, match=message):
        GroundingInferencer(irvg_export.directory)


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(format_version=3), 'format version 3'),
        (dict(format='other'), 'not written by irvg export'),
        (dict(presence_threshold=7), 'from 0 to 1'),
        (dict(judges_presence='no'), 'judges_presence is missing or invalid'),
        (dict(tokenizer={}), 'is invalid'),
        (dict(pipeline=[{'type': 'os.getcwd'}]), 'not registered'),
        (dict(data_preprocessor={'type': 'os.getcwd'}), 'not registered'),
        (dict(data_preprocessor={'type': 'DetDataPreprocessor'}), 'could run code'),
    ],
)
def test_export_rejects_invalid_manifest(export_copy, changes, message):
    update_manifest(export_copy, **changes)
    with pytest.raises(InputError, match=rf'export\.json: .*{message}'):
        GroundingInferencer(export_copy)


def test_export_rejects_mismatched_missing_and_corrupt_files(export_copy, irvg_plus_export):
    def assert_load_fails(message):
        with pytest.raises(InputError, match=message):
            GroundingInferencer(export_copy)

    shutil.copy(irvg_plus_export.directory / 'expression.onnx', export_copy)
    assert_load_fails('expression.onnx: .* belongs to another export')
    (export_copy / 'expression.onnx').unlink()
    assert_load_fails('expression.onnx: no such file')
    replace_image_graph(export_copy, b'not a graph')
    assert_load_fails('image.onnx: not an ONNX file')
    (export_copy / 'export.json').write_text('{"format')
    assert_load_fails('export.json: not valid JSON')


@parametrize_runtime
@pytest.mark.parametrize('location', ['weight', 'subgraph', 'operator'])
def test_session_rejects_external_data_and_custom_operators(export_copy, onnx, location, runtime):
    model = onnx.load(export_copy / 'image.onnx')
    node, tensor = model.graph.node[0], model.graph.initializer[0]
    if location == 'subgraph':
        tensor = node.attribute.add().g.sparse_initializer.add().values
    if location == 'operator':
        node.domain = 'com.microsoft'
    else:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key='location', value='../external.bin')
    replace_image_graph(export_copy, model.SerializeToString())
    with pytest.raises(InputError, match=r'image\.onnx: .* not allowed'):
        GroundingInferencer(export_copy, runtime=runtime)


@parametrize_runtime
def test_session_reports_unknown_operator_in_one_line(
    export_copy, onnx, runtime, records_path, capfd
):
    model = onnx.load(export_copy / 'image.onnx')
    model.graph.node[0].op_type = 'UnknownOp'
    replace_image_graph(export_copy, model.SerializeToString())
    arguments = ['--input', str(records_path), '--model', str(export_copy), '--runtime', runtime]
    assert main(['predict', *arguments]) == InputError.exit_status
    (line,) = ''.join(capfd.readouterr()).splitlines()
    assert f'{RUNTIMES[runtime].display_name} cannot load the graph' in line and 'UnknownOp' in line
