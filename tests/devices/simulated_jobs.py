"""`python simulated_jobs.py RECORDS CONFIG...` trains, tests and predicts on the simulated device.

It also resumes the first config's run, and writes `report.json` next to each config.
"""

import gc
import json
import sys
from pathlib import Path

import mmengine.device.utils
import pytest
import torch
from mmengine.hooks import Hook

from irvg_mm import GroundingInferencer
from irvg_mm.apis.config import load_config
from irvg_mm.apis.train import build_runner, evaluate
from irvg_mm.compat import disable_config_formatting
from irvg_mm.records import read_records

# isort: split
# Last, so that no library detects it as a real accelerator during import.
import simulated_device
from simulated_device import DEVICE_NAME, SimulationMode, sync_points


class SyncCounterHook(Hook):
    def __init__(self):
        self.steps = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        sync_points.clear()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.steps.append(list(sync_points))


def load_job_config(path, **overrides):
    config = load_config(path, overrides)
    disable_config_formatting(config)
    return config


def check_simulation():
    tensor = torch.ones(2, device=DEVICE_NAME)
    with pytest.raises(RuntimeError, match='is on the host'):
        tensor + torch.ones(2)
    with pytest.raises(TypeError, match='float64'):
        tensor.double()
    sync_points.clear()
    assert tensor.sum().item() == 2 and tensor.new_tensor([3]).tolist() == [3]
    assert len(sync_points) == 3


def run_jobs(records_path, config_path, should_resume):
    runner, counter = build_runner(load_job_config(config_path)), SyncCounterHook()
    runner.register_hook(counter, 'LOWEST')
    runner.train()
    report = {'sync_points': counter.steps}
    report['host_tensor_names'] = [
        name
        for name, tensor in (*runner.model.named_parameters(), *runner.model.named_buffers())
        if not isinstance(tensor, simulated_device.SimulatedTensor)
    ]
    weights, predictions_path = (
        config_path.parent / 'work/epoch_2.pth',
        config_path.parent / 'predictions.jsonl',
    )
    if should_resume:
        resumed_runner = build_runner(
            load_job_config(config_path, resume='auto', **{'train_cfg.max_epochs': 3})
        )
        resumed_runner.train()
        report['resumed_to_step'] = resumed_runner.iter
    evaluate(
        load_job_config(config_path, **{'test_evaluator.out_file': str(predictions_path)}), weights
    )
    report['test_loop'] = [json.loads(line) for line in predictions_path.read_text().splitlines()]
    for device in ('cpu', DEVICE_NAME):
        inferencer = GroundingInferencer(weights, device=device)
        options = dict(
            image_root=records_path.parent, out_dir=config_path.parent / device, heatmaps=True
        )
        report[device] = list(inferencer.stream(read_records(records_path), 3, **options))
    (config_path.parent / 'report.json').write_text(json.dumps(report))


if __name__ == '__main__':
    gc.set_threshold(50_000)  # Fewer collections while PyTorch is imported.
    torch.set_num_threads(1)
    mmengine.device.utils.DEVICE = DEVICE_NAME
    with SimulationMode():
        check_simulation()
        for config_file in sys.argv[2:]:
            run_jobs(Path(sys.argv[1]), Path(config_file), config_file == sys.argv[2])
