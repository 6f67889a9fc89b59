"""Datasets, their sampler and their transforms, registered with MMDetection on import."""

import irvg_mm.compat  # noqa: F401
from irvg_mm.datasets.generated import ClassDataset, ShapesDataset
from irvg_mm.datasets.grounding import EpochSampler, GroundingDataset, SampleKey
from irvg_mm.datasets.transforms import (
    ColourJitter,
    MaskReferences,
    PackGroundingInputs,
    ResizeLongSide,
    TextAwareCrop,
    TextAwareFlip,
)
from irvg_mm.structures import Expression

__all__ = [
    'ClassDataset',
    'ColourJitter',
    'EpochSampler',
    'Expression',
    'GroundingDataset',
    'MaskReferences',
    'PackGroundingInputs',
    'ResizeLongSide',
    'SampleKey',
    'ShapesDataset',
    'TextAwareCrop',
    'TextAwareFlip',
]
