"""A hook for the distributed test, which records values to compare between ranks."""

import hashlib
import json
from pathlib import Path

import torch
from mmdet.registry import HOOKS
from mmengine.device import get_device
from mmengine.hooks import Hook


@HOOKS.register_module()
class RankReportHook(Hook):
    def before_train(self, runner):
        self.first_random_value = torch.rand((), device=get_device()).item()

    def after_train(self, runner):
        weights = torch.cat([weight.detach().flatten() for weight in runner.model.parameters()])
        report = {
            'backend': torch.distributed.get_backend(),
            'weights': hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest(),
            'first_random_value': self.first_random_value,
        }
        Path(runner.work_dir, f'rank{runner.rank}.json').write_text(json.dumps(report))
