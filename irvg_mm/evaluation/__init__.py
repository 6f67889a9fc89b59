"""The grounding metric, registered with MMDetection on import."""

import irvg_mm.compat  # noqa: F401
from irvg_mm.evaluation.metric import GroundingMetric

__all__ = ['GroundingMetric']
