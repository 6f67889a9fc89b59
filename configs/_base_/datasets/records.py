# The paper's pipelines and batches. A config adds each dataset's `data_root` and `ann_file`.
train_pipeline = [
    dict(type='TextAwareCrop', prob=0.5, min_fraction=0.6),
    dict(type='ResizeLongSide', size=[448, 480, 512, 544, 576, 608, 640]),
    dict(type='TextAwareFlip', prob=0.5),
    dict(type='ColourJitter', prob=0.8, strength=0.4),
    dict(type='MaskReferences', count=3),
    dict(type='PackGroundingInputs'),
]
test_pipeline = [dict(type='ResizeLongSide', size=640), dict(type='PackGroundingInputs')]

train_dataloader = dict(
    batch_size=16,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type='EpochSampler', shuffle=True),
    dataset=dict(type='GroundingDataset', pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=4,  # images, each with all its expressions
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False, round_up=False),
    dataset=dict(type='GroundingDataset', pipeline=test_pipeline, test_mode=True),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='GroundingMetric')
test_evaluator = dict(type='GroundingMetric')
