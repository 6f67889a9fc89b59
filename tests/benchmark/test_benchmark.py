"""Tests of what the benchmark runs and reports. No speed is asserted."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from irvg_mm.benchmark import report
from irvg_mm.benchmark.cases import BenchmarkSuite, run_convolution, run_inference
from irvg_mm.benchmark.timer import FlopCounter, Timing, Variant, time_variants
from irvg_mm.benchmark.workload import (
    MODEL_CONFIGS,
    build_overrides,
    create_workload,
    get_model_files,
    write_model_files,
)
from irvg_mm.cli.main import main
from irvg_mm.errors import InputError
from irvg_mm.records import read_records


class StopLoop(BaseException):
    pass


def run_first_step(variant):
    """Return the number of work units that the first step reports."""

    def stop_loop(unit_count):
        raise StopLoop(unit_count)

    with pytest.raises(StopLoop) as exception_info:
        variant.run_loop(stop_loop)
    return exception_info.value.args[0]


@pytest.fixture(scope='module')
def workload(tmp_path_factory):
    return create_workload(tmp_path_factory.mktemp('workload'))


@pytest.fixture(scope='module')
def suite(workload, make_tiny_config):
    """A suite with the real configs, whose models are replaced by the tiny one."""
    tiny_model = make_tiny_config().model
    tiny_model.data_preprocessor.canvas = 640
    tiny_model.image_encoder.backbone.strides = (2, 2, 2)
    for name, config_name in MODEL_CONFIGS.items():
        files = get_model_files(workload, name)
        overrides = build_overrides(workload, files)
        overrides = {key: value for key, value in overrides.items() if not key.startswith('model')}
        overrides['model'] = {'_delete_': True, **tiny_model}
        write_model_files(config_name, overrides, files)
    return BenchmarkSuite(workload=workload, batch_size=2)


@pytest.mark.parametrize(
    ('name', 'unit_counts'), [('test', [1, 28]), ('train', [2, 2]), ('train-grouped', [2, 14])]
)
def test_baseline_step_has_one_expression_per_image(suite, name, unit_counts):
    case = next(suite.iter_cases(name))
    assert [run_first_step(variant) for variant in case.variants.values()] == unit_counts


def test_loader_and_inference_cases_count_images(suite, monkeypatch):
    monkeypatch.setattr(torch, 'set_num_threads', lambda count: None)
    variants = [case.variants['default'] for case in suite.iter_cases('loader')]
    assert [run_first_step(variant) for variant in variants] == [16, 8]
    assert run_first_step(next(suite.iter_cases('answer')).variants['plain baseline']) == 1


def test_stream_case_has_variant_per_runtime(suite, workload, repository_root):
    for name in MODEL_CONFIGS:
        get_model_files(workload, name).export.symlink_to(repository_root / 'tests/released/export')
    variants = next(replace(suite, onnx=True).iter_cases('stream')).variants
    assert list(variants) == ['plain baseline', 'default', 'ONNX Runtime', 'OpenVINO']
    assert [run_first_step(variant) for variant in variants.values()] == [1, 7, 7, 7]


def test_workload_has_seven_texts_per_image(workload):
    assert len(list(read_records(workload.records_path))) == 7 * 512
    assert len({path.read_bytes() for path in workload.image_paths}) == 32


def test_workload_rejects_too_few_images(records_path):
    with pytest.raises(InputError, match='have 4 images'):
        create_workload(records_path.parent, records_path)


def test_flop_counter_matches_hand_count():
    with torch.inference_mode(), FlopCounter() as counter:
        gflop = run_first_step(Variant(partial(run_convolution, False)))
        torch.nn.functional.linear(torch.ones(3, 5), torch.ones(7, 5))
    # Two FLOPs per weight and output position: a 3x3 kernel, 256 channels and a 40x40 output.
    assert gflop * 1e9 == pytest.approx(2 * 9 * 256 * 256 * 40 * 40)
    assert counter.total == round(gflop * 1e9) + 2 * 3 * 5 * 7


def test_time_variants_continues_after_failure(workload, forkserver_context):
    variants = {
        'failing': Variant(partial(run_inference, workload, {'model': 'missing.pth'}, 1)),
        'working': Variant(partial(run_convolution, False)),
    }
    error, timing = time_variants(variants, warmup_rounds=1, timed_rounds=2).values()
    assert error == 'missing.pth: no such file'
    assert timing.gflop == pytest.approx(1)
    assert timing.min_seconds <= timing.median_seconds <= timing.max_seconds
    assert timing.peak_bytes > 100 << 20


def test_cli_reports_ratios_and_failures(monkeypatch, capsys, workload):
    # The peak FLOP rate, then one dict for each of the two starter cases.
    timings = iter(
        [
            {'fp32': Timing(0.02, 0.01, 0.03, None, 0)},
            {
                '1 expression': Timing(1.0, 0.9, 1.1, 50, 1 << 30),
                '7 expressions': Timing(1.25, 1, 2, 100, 1 << 29),
            },
            {'1 expression': 'no weights', '7 expressions': Timing(2.0, 2, 2, None, 0)},
        ]
    )
    monkeypatch.setattr(report, 'time_variants', lambda *args, **kwargs: next(timings))
    monkeypatch.setattr(report, 'create_workload', lambda *args: workload)
    monkeypatch.setattr('signal.signal', lambda *args: None)
    assert main(['benchmark', '--only', 'starter', '--json']) == 1
    stdout, stderr = capsys.readouterr()
    result = json.loads(stdout)
    first, second, failed, last = result['rows']
    assert result['peak_gflops'] == 100 and first['flop_utilization'] == 0.5
    assert (second['speedup'], second['flop_utilization'], second['peak_gib']) == (0.8, 0.8, 0.5)
    assert failed['error'] == 'no weights' and last['speedup'] is None
    assert 'no weights (failed variants: 1)' in stderr
    table = ' '.join(report.format_report(result).split())
    assert '| 1,250 | 1,000 to 2,000 | image | 0.80' in table
