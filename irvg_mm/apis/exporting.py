"""Exports a model to ONNX files, which the inferencer runs in ONNX Runtime or OpenVINO."""

from pathlib import Path

from irvg_mm.apis.model_zoo import load_model_with_spec
from irvg_mm.deployment.exported_model import ExportedModel
from irvg_mm.deployment.manifest import EXPORT_FILES, list_export_outputs, write_export
from irvg_mm.deployment.runtimes import list_installed_runtimes, require_packages, select_runtime
from irvg_mm.deployment.tracer import trace_model
from irvg_mm.deployment.verification import check_export
from irvg_mm.errors import InputError
from irvg_mm.utils.fileio import validate_output_paths, write_directory_atomically


def export_model(
    model: str | Path,
    folder: str | Path,
    weights: str | Path | None = None,
    *,
    overwrite: bool = False,
    runtime: str | None = None,
) -> Path:
    """Trace a model, verify the graphs against it, and only then write them to `folder`.

    Args:
        model: A checkpoint, a published file, a zoo name or a URL; or a config, if `weights` is
            given.
        folder: A new or empty directory, or an earlier export to replace.
        weights: A checkpoint, a published file, a zoo name or a URL.
        overwrite: Allow other files in `folder`. Only those with an export's names are replaced.
        runtime: Verify the graphs in this runtime only, instead of in every installed one.

    Returns:
        The export directory.
    """
    require_packages('onnxscript')
    select_runtime(runtime)  # Fails before tracing if no suitable runtime is installed.
    directory, source = Path(folder).expanduser(), str(weights or model)
    validate_output_paths(list_export_outputs(directory), (model, weights), overwrite)
    with write_directory_atomically(
        directory, EXPORT_FILES, allow_other_files=overwrite
    ) as staging_dir:
        (detector, _), spec = load_model_with_spec(model, weights)
        write_export(staging_dir, detector, spec, trace_model(detector, source))
        for runtime_name in [runtime] if runtime else list_installed_runtimes():
            try:
                exported = ExportedModel(staging_dir, runtime=runtime_name)
            except InputError as error:
                reason = str(error).removeprefix(f'{staging_dir}/')
                raise InputError(f'{source}: the export cannot be loaded: {reason}') from error
            check_export(detector, exported, source)
    return directory
