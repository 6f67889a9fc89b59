"""IR-VG and its modules. Importing this package registers them with MMDetection."""

import irvg_mm.compat  # noqa: F401
from irvg_mm.models.backbones.backbone_encoder import BackboneImageEncoder
from irvg_mm.models.backbones.detr_encoder import DetrImageEncoder
from irvg_mm.models.backbones.open_region_encoder import OpenRegionEncoder
from irvg_mm.models.backbones.transformers_encoder import TransformersImageEncoder
from irvg_mm.models.data_preprocessors.data_preprocessor import GroundingDataPreprocessor
from irvg_mm.models.dense_heads.mfsd_head import MFSDHead
from irvg_mm.models.dense_heads.mrcs_head import MRCSHead
from irvg_mm.models.detectors.irvg import IRVG
from irvg_mm.models.detectors.own_classes_irvg import OwnClassesIRVG
from irvg_mm.models.language_models.open_word_encoder import OpenWordEncoder
from irvg_mm.models.language_models.transformers_encoder import (
    BertTextEncoder,
    TransformersTextEncoder,
)
from irvg_mm.models.losses.criterion import BoxLoss, CenterpointLoss, ExistenceLoss
from irvg_mm.models.necks.adapter import TowerAdapter
from irvg_mm.models.necks.imvf import IMVF
from irvg_mm.models.query_generators.detr_queries import DetrQueries
from irvg_mm.models.query_generators.query_source import LearnedQueries, PeakQueries, QuerySource
from irvg_mm.models.query_generators.word_queries import WordQueries
from irvg_mm.models.task_modules.assigners import AllQueriesAssigner, OneToOneAssigner
from irvg_mm.models.utils.tower import ImageTower, TextTower
from irvg_mm.structures import Assignment, Candidates, Fusion, Regions, TextFeatures, VisualMap

__all__ = [
    'IMVF',
    'IRVG',
    'AllQueriesAssigner',
    'Assignment',
    'BackboneImageEncoder',
    'BertTextEncoder',
    'BoxLoss',
    'Candidates',
    'CenterpointLoss',
    'DetrImageEncoder',
    'DetrQueries',
    'ExistenceLoss',
    'Fusion',
    'GroundingDataPreprocessor',
    'ImageTower',
    'LearnedQueries',
    'MFSDHead',
    'MRCSHead',
    'OneToOneAssigner',
    'OpenRegionEncoder',
    'OpenWordEncoder',
    'OwnClassesIRVG',
    'PeakQueries',
    'QuerySource',
    'Regions',
    'TextFeatures',
    'TextTower',
    'TowerAdapter',
    'TransformersImageEncoder',
    'TransformersTextEncoder',
    'VisualMap',
    'WordQueries',
]
