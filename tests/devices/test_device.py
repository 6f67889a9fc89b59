"""The tests of `make test-gpu`. Without `--device`, the fast ones run on the CPU."""

import json
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import mmengine.device.utils
import numpy as np
import pytest
import torch
from mmengine.config import Config

from irvg_mm import GroundingInferencer
from irvg_mm.cli.main import main
from irvg_mm.records import read_records

DROPOUT_OVERRIDES = {'model.decoder.dropout': 0.3, 'model.neck.dropout': 0.3}
# Adam scales gradients that are only rounding noise to a full step, so runs would diverge.
SGD_OVERRIDES = {'optim_wrapper.optimizer': dict(_delete_=True, type='SGD', lr=0.01)}


@pytest.fixture(scope='module', autouse=True)
def device(request):
    name = request.config.getoption('device') or 'cpu'
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mmengine.device.utils, 'DEVICE', name)
        patch.setattr(Config, 'pretty_text', '')  # formatting takes longer than these runs do
        # TF32 has a 10-bit mantissa, which would hide small errors.
        patch.setattr(torch.backends.cudnn, 'allow_tf32', False)
        yield name


def run_irvg(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def train_config(config, *flags):
    run_irvg('train', config, *flags)
    return config.parent / 'work/epoch_2.pth'


@pytest.fixture(scope='module')
def get_trained_model(write_config):
    """A cached function that returns a design's config and trained checkpoint."""
    return cache(lambda design: (config := write_config(design), train_config(config)))


@pytest.fixture(scope='module')
def predict(device_records_path):
    def run_inference(weights, device, repeats=1, **options):
        inferencer = GroundingInferencer(weights, device=device, cached_photos=0, **options)
        queries = list(read_records(device_records_path)) * repeats
        return list(inferencer.stream(queries, image_root=device_records_path.parent))

    return run_inference


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_predictions_close(actual, expected, amp=False):
    box_errors, score_errors = (
        np.abs(
            np.subtract(
                [prediction[key] for prediction in actual],
                [prediction[key] for prediction in expected],
            )
        )
        for key in ('candidate', 'score')
    )
    if amp:  # a barely trained model has nearly tied queries, so a few predictions switch
        assert np.median(box_errors.max(1)) < 3 and 0 < np.median(score_errors) < 0.03
    else:
        assert box_errors.max() < 0.1 and score_errors.max() < 1e-3


def compute_relative_distance(actual, expected, start):
    """Return the distance between two checkpoints, relative to the update since `start`."""
    states = [torch.load(path, 'cpu')['state_dict'] for path in (actual, expected, start)]
    names = [name for name in states[0] if name.startswith('network.')]
    actual, expected, start = (
        torch.cat([state[name].flatten() for name in names]) for state in states
    )
    return float((actual - expected).norm() / (expected - start).norm())


@pytest.mark.parametrize('amp', [False, True], ids=['fp32', 'amp'])
def test_device_predictions_match_cpu(get_trained_model, predict, device, design, amp, tmp_path):
    config, weights = get_trained_model(design)
    expected = predict(weights, 'cpu')
    assert_predictions_close(predict(weights, device, amp=amp), expected, amp)
    run_irvg('test', config, weights, '--out', tmp_path / 'out.jsonl', *['--amp'] * amp)
    assert_predictions_close(read_jsonl(tmp_path / 'out.jsonl'), expected, amp)


@pytest.mark.slow
@pytest.mark.parametrize('flags', [[], ['--amp']], ids=['fp32', 'amp'])
def test_device_training_matches_cpu(write_config, design, flags, monkeypatch):
    # Random streams differ between devices, so all sampling is disabled.
    overrides = SGD_OVERRIDES | {'model.decoder.mixture_weight': 0.0}
    if design == 'detr':
        overrides['model.adapter.dropout'] = 0.0
        overrides['model.decoder.queries'] = dict(type='DetrQueries', object_dims=64, dropout=0.0)
    config = write_config(design, **overrides)
    actual = train_config(config, *flags)
    monkeypatch.setattr(mmengine.device.utils, 'DEVICE', 'cpu')
    expected = train_config(write_config(design, **overrides))
    distance = compute_relative_distance(actual, expected, config.with_name('random.pth'))
    assert distance < (0.7 if flags else 0.05)


def test_resume_matches_uninterrupted_run(write_config, device):
    config = write_config('paper', **DROPOUT_OVERRIDES)
    uninterrupted = train_config(config)
    first_checkpoint = uninterrupted.with_name('epoch_1.pth')
    resumed = train_config(write_config('paper', **DROPOUT_OVERRIDES), '--resume', first_checkpoint)
    # Gradient summation on a GPU is nondeterministic.
    tolerance = 0 if device == 'cpu' else 0.1
    assert compute_relative_distance(resumed, uninterrupted, first_checkpoint) <= tolerance


@pytest.mark.slow
def test_ranks_share_weights_but_not_random_state(
    write_config, predict, device, environment, repository_root, tmp_path
):
    """Uses NCCL on all GPUs, or gloo on two processes."""
    world_size = torch.cuda.device_count() if device == 'cuda' else 2
    config = write_config('peaks', **DROPOUT_OVERRIDES)
    with config.open('a') as file:
        file.write("custom_hooks = [dict(type='RankReportHook')]\n")
        file.write("custom_imports['imports'].append('rank_report')\n")

    def run_script(script, *arguments):
        with socket.socket() as probe:
            probe.bind(('127.0.0.1', 0))
            port = str(probe.getsockname()[1])
        job_environment = environment | {'PYTHON': sys.executable, 'PORT': port}
        job_environment['PYTHONPATH'] += f':{Path(__file__).parent}'
        if device == 'cpu':
            job_environment['CUDA_VISIBLE_DEVICES'] = ''
        command = ['bash', repository_root / 'tools' / script, *map(str, arguments)]
        subprocess.run(command, env=job_environment, check=True, timeout=240)

    run_script('dist_train.sh', config, world_size)
    work_dir = config.with_name('work')
    reports = [
        json.loads((work_dir / f'rank{rank}.json').read_text()) for rank in range(world_size)
    ]
    assert {report['backend'] for report in reports} == {'nccl' if device == 'cuda' else 'gloo'}
    assert len({report['weights'] for report in reports}) == 1
    assert len({report['first_random_value'] for report in reports}) == world_size
    run_script(
        'dist_test.sh',
        config,
        work_dir / 'epoch_2.pth',
        world_size,
        '--out',
        tmp_path / 'out.jsonl',
    )
    assert_predictions_close(
        read_jsonl(tmp_path / 'out.jsonl'), predict(work_dir / 'epoch_2.pth', 'cpu')
    )


@pytest.mark.slow
@pytest.mark.parametrize('options', [True, {'mode': 'reduce-overhead'}], ids=['compile', 'graphs'])
def test_compiled_model_matches_eager(get_trained_model, predict, device, options):
    torch.compiler.reset()
    _, weights = get_trained_model('paper')
    # A graph is warmed up, then recorded, and only then replayed.
    actual = predict(weights, device, repeats=3, compile=options)
    assert_predictions_close(actual, predict(weights, 'cpu') * 3)


@pytest.mark.slow
def test_cuda_graphs_preserve_gradient_accumulation(write_config):
    torch.compiler.reset()
    overrides = SGD_OVERRIDES | {
        'model.decoder.mixture_weight': 0.0,
        'optim_wrapper.accumulative_counts': 2,
        'train_dataloader.batch_size': 1,
        'train_cfg.val_begin': 3,
    }
    config = write_config('paper', **overrides)
    expected = train_config(write_config('paper', **overrides))
    actual = train_config(config, '--cuda-graphs')
    assert compute_relative_distance(actual, expected, config.with_name('random.pth')) < 0.05
