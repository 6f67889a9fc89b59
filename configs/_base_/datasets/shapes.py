# Generated scenes: four objects on 96x96 pixels. Nothing is prepared or downloaded.
train_pipeline = [
    dict(type='TextAwareFlip', prob=0.5),
    dict(type='MaskReferences', count=1),
    dict(type='PackGroundingInputs'),
]
test_pipeline = [dict(type='ResizeLongSide', size=96), dict(type='PackGroundingInputs')]

train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type='EpochSampler', shuffle=True),
    dataset=dict(
        type='ShapesDataset',
        split='train',
        num_scenes=4000,
        targets=6,
        edited_and_swapped=2,
        texts_per_photo=8,
        pipeline=train_pipeline,
    ),
)
_eval_dataset = dict(
    type='ShapesDataset', targets=4, edited_and_swapped=4, pipeline=test_pipeline, test_mode=True
)
_sequential_sampler = dict(type='DefaultSampler', shuffle=False, round_up=False)
val_dataloader = dict(
    batch_size=16,
    sampler=_sequential_sampler,
    dataset=dict(_eval_dataset, split='val', num_scenes=100),
)
test_dataloader = dict(
    batch_size=16,
    sampler=_sequential_sampler,
    dataset=dict(_eval_dataset, split='test', num_scenes=400),
)
val_evaluator = dict(type='GroundingMetric')
test_evaluator = dict(type='GroundingMetric')
