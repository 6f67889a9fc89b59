"""The runner, its loops and its hooks. Importing this package registers them with MMDetection."""

import irvg_mm.compat  # noqa: F401
from irvg_mm.engine.hooks.checkpoint_hook import SafeCheckpointHook
from irvg_mm.engine.hooks.monitor_hooks import (
    LossEarlyStoppingHook,
    PredictionVisualizationHook,
    ProgressBarHook,
)
from irvg_mm.engine.hooks.tower_hooks import FeatureCacheHook, FreezeTowersHook
from irvg_mm.engine.optimizers import Bf16OptimWrapper
from irvg_mm.engine.runner.grounding_runner import GroundingRunner
from irvg_mm.engine.runner.loops import ClassValLoop, GroundingTrainLoop

__all__ = [
    'Bf16OptimWrapper',
    'ClassValLoop',
    'FeatureCacheHook',
    'FreezeTowersHook',
    'GroundingRunner',
    'GroundingTrainLoop',
    'LossEarlyStoppingHook',
    'PredictionVisualizationHook',
    'ProgressBarHook',
    'SafeCheckpointHook',
]
