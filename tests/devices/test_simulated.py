"""Training, resuming, testing and predicting on a simulated device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope='module')
def reports(environment, designs, write_config, device_records_path):
    configs = {design: write_config(design) for design in designs}
    command = [
        sys.executable,
        TEST_DIRECTORY / 'simulated_jobs.py',
        device_records_path,
        *configs.values(),
    ]
    subprocess.run(command, env=environment | {'CUDA_VISIBLE_DEVICES': ''}, check=True)
    return {
        design: json.loads(config.with_name('report.json').read_text())
        for design, config in configs.items()
    }


def test_model_tensors_stay_on_device(reports, design):
    assert reports[design]['host_tensor_names'] == []


def test_run_resumes_on_device(reports):
    assert reports['paper']['resumed_to_step'] == 6


def test_training_step_synchronizes_once(reports, design):
    steps = reports[design]['sync_points']
    # The first epoch fills the caches, which are in host memory.
    for sync_points in steps[2:] if design == 'detr' else steps:
        assert len(sync_points) == 1, sync_points
    assert len(steps) == 4


@pytest.mark.parametrize('job', ['test_loop', 'simulated'])
def test_simulated_predictions_match_cpu(reports, design, job):
    cpu_predictions = reports[design]['cpu']
    assert len({prediction['score'] for prediction in cpu_predictions}) == 12
    for prediction, cpu_prediction in zip(reports[design][job], cpu_predictions, strict=True):
        assert prediction['candidate'] == pytest.approx(cpu_prediction['candidate'], abs=0.02)
        assert prediction['score'] == pytest.approx(cpu_prediction['score'], abs=1e-4)
        assert len(prediction.get('boxes', ())) == len(cpu_prediction.get('boxes', ()))
