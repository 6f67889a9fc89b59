import subprocess
import sys
from itertools import islice

import pytest

from irvg_mm.apis.exporting import export_model
from irvg_mm.apis.model_zoo import load_model
from irvg_mm.cli.main import main
from irvg_mm.deployment.exported_model import ExportedModel
from irvg_mm.deployment.tracer import iter_image_output_names
from irvg_mm.deployment.verification import check_export
from irvg_mm.errors import InputError
from irvg_mm.models import DetrImageEncoder

NUM_MAP_OUTPUTS = 4  # of the image graph; the region outputs follow
NUM_STANDARD_OUTPUTS = NUM_MAP_OUTPUTS + 2  # with the regions' features and boxes


def snapshot_directory(directory):
    return {str(path): path.is_file() and path.read_bytes() for path in directory.rglob('*')}


def test_image_outputs_are_named_by_tower_or_numbered(irvg_plus_export):
    session = ExportedModel(irvg_plus_export.directory).image_session
    assert session.output_names[NUM_STANDARD_OUTPUTS:] == ['object_classes', 'object_colours']
    model = load_model(irvg_plus_export.checkpoint).model
    model.towers['image'].extra_feature_names = ['depths']
    names = list(
        islice(iter_image_output_names(model), NUM_STANDARD_OUTPUTS, NUM_STANDARD_OUTPUTS + 2)
    )
    assert names == ['object_depths', 'object_feature_1']


def test_export_folds_batch_norm_and_stores_no_local_path(irvg_export, onnx, repository_root):
    graph = onnx.load(irvg_export.directory / 'image.onnx').graph
    initializers = {tensor.name for tensor in graph.initializer}
    conv_weights = [node.input[1:] for node in graph.node if node.op_type == 'Conv']
    assert conv_weights and all(initializers.issuperset(names) for names in conv_weights)
    assert 'BatchNormalization' not in {node.op_type for node in graph.node}
    for path in irvg_export.directory.iterdir():
        for fragment in (repository_root, sys.prefix, irvg_export.directory.parent, '.py"'):
            assert str(fragment).encode() not in path.read_bytes()


def test_export_overwrites_modified_export_through_symlink(
    irvg_export, export_copy, mock_tracer, tmp_path
):
    (export_copy / 'image.onnx').write_text('old')
    (tmp_path / 'link').symlink_to(export_copy)
    export_model(irvg_export.checkpoint, tmp_path / 'link', overwrite=True)
    expected = (irvg_export.directory / 'image.onnx').read_bytes()
    assert (export_copy / 'image.onnx').read_bytes() == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ['link', 'onnx']


def test_export_does_not_replace_unrelated_files(export_copy, tmp_path):
    (export_copy / 'notes.txt').write_text('user data')
    (tmp_path / 'other').mkdir()
    (tmp_path / 'other/export.json').write_text('{}')
    snapshot = snapshot_directory(tmp_path)
    for directory, message in [
        (export_copy, 'contains notes.txt'),
        (export_copy / 'notes.txt', 'path is a file'),
        (tmp_path / 'other', 'not an unchanged output'),
    ]:
        with pytest.raises(InputError, match=message):
            export_model('never loaded', directory)
    assert snapshot_directory(tmp_path) == snapshot


def test_failed_verification_keeps_earlier_export(save_model, export_copy, mock_tracer, tmp_path):
    snapshot = snapshot_directory(tmp_path)
    with pytest.raises(InputError, match=r'not match the model on 1 expression .*: scores differ'):
        export_model(save_model(predicts_presence=True), export_copy)
    assert snapshot_directory(tmp_path) == snapshot


def test_check_export_tolerates_near_ties_but_not_wrong_outputs(irvg_plus_export):
    model = load_model(irvg_plus_export.checkpoint).model
    exported = ExportedModel(irvg_plus_export.directory)
    image_session, expression_session = exported.image_session, exported.expression_session
    box_offsets = [0.3, 0, 0.3]

    def run_with_reversed_regions(*inputs):
        outputs = image_session(*inputs)
        return outputs[:NUM_MAP_OUTPUTS] + [tensor.flip(1) for tensor in outputs[NUM_MAP_OUTPUTS:]]

    def run_with_intermittent_box_error(*inputs):
        boxes, scores, *per_candidate = expression_session(*inputs)
        offset = box_offsets.pop() if box_offsets else 0
        return boxes + offset, scores, *(tensor.flip(1) for tensor in per_candidate)

    def run_with_misaligned_scores(*inputs):
        *outputs, other_scores, own_scores = expression_session(*inputs)
        return [*outputs, other_scores.flip(1), own_scores]

    def run_with_error_at_width_64(pixels, sizes):
        return image_session(pixels * (pixels.shape[3] != 64), sizes)

    exported.image_session = run_with_reversed_regions
    exported.expression_session = run_with_intermittent_box_error
    check_export(model, exported, 'model')
    exported.expression_session = run_with_misaligned_scores
    with pytest.raises(InputError, match=r'(other|own)_\w+ differ'):
        check_export(model, exported, 'model')
    exported.image_session = run_with_error_at_width_64
    with pytest.raises(InputError, match='on a 64x96 image: features differ'):
        check_export(model, exported, 'model')


def test_export_reports_untraceable_module_in_one_line(irvg_export, tmp_path, monkeypatch, capfd):
    original_forward = DetrImageEncoder.forward

    def forward_with_branch(self, pixels, sizes):
        return original_forward(self, pixels if pixels.sum() > 0 else -pixels, sizes)

    monkeypatch.setattr(DetrImageEncoder, 'forward', forward_with_branch)
    assert (
        main(['export', str(irvg_export.checkpoint), str(tmp_path / 'onnx')])
        == InputError.exit_status
    )
    (line,) = ''.join(capfd.readouterr()).splitlines()
    assert 'the image graph cannot be exported: in ' in line
    assert 'forward_with_branch, line' in line and 'data-dependent' in line
    assert not any(tmp_path.iterdir())


def test_exporting_import_registers_all_components(checkpoint):
    script = 'import sys, irvg_mm.apis.exporting as api; api.load_model_with_spec(sys.argv[1])'
    result = subprocess.run([sys.executable, '-c', script, checkpoint], capture_output=True)
    assert result.returncode == 0, result.stderr
