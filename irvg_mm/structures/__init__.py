"""Data structures that are passed between the stages of a model.

Shape notation: B images, N expressions, T texts (the N expressions followed by their copies with
masked words), L tokens, C channels, S decoder stages, Q queries, K regions, G ground-truth boxes,
and a feature map of H x W cells. A padding mask is True on padding. Unless a name or comment says
xyxy, boxes are (cx, cy, w, h), normalized to the unpadded image. The paper's modules are MRCS (the
centerpoint head), IMVF (the fusion neck) and MFSD (the decoder).
"""

import irvg_mm.compat  # noqa: F401
from irvg_mm.structures.data_samples import Expression, ExpressionResult
from irvg_mm.structures.features import (
    DETR_REGION_FEATURE_NAMES,
    OPEN_REGION_FEATURE_NAMES,
    DenseRegionFeatures,
    DetrRegionFeatures,
    Fusion,
    Heatmaps,
    OpenRegionFeatures,
    OpenWordFeatures,
    Regions,
    TextFeatures,
    VisualMap,
    compute_center_cell_indices,
)
from irvg_mm.structures.inputs import (
    Batch,
    ClassTargets,
    HeatmapTextIndices,
    ImageBuckets,
    PaddedImages,
    Targets,
    TextBatch,
)
from irvg_mm.structures.outputs import (
    Assignment,
    Candidates,
    DecoderOutput,
    Detections,
    NetworkOutput,
    PluralLogits,
    PredictionTensors,
)

__all__ = [
    'DETR_REGION_FEATURE_NAMES',
    'OPEN_REGION_FEATURE_NAMES',
    'Assignment',
    'Batch',
    'Candidates',
    'ClassTargets',
    'DecoderOutput',
    'DenseRegionFeatures',
    'Detections',
    'DetrRegionFeatures',
    'Expression',
    'ExpressionResult',
    'Fusion',
    'HeatmapTextIndices',
    'Heatmaps',
    'ImageBuckets',
    'NetworkOutput',
    'OpenRegionFeatures',
    'OpenWordFeatures',
    'PaddedImages',
    'PluralLogits',
    'PredictionTensors',
    'Regions',
    'Targets',
    'TextBatch',
    'TextFeatures',
    'VisualMap',
    'compute_center_cell_indices',
]
