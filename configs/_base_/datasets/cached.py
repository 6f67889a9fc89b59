# The only augmentation is a flip, so that a frozen tower's features can be cached.
_base_ = './records.py'

_resize, _pack = dict(type='ResizeLongSide', size=512), dict(type='PackGroundingInputs')
train_pipeline = [_resize, dict(type='TextAwareFlip', prob=0.5), _pack]
test_pipeline = [_resize, _pack]

train_dataloader = dict(
    batch_size=8, num_workers=0, dataset=dict(texts_per_photo=8, pipeline=train_pipeline)
)
val_dataloader = dict(num_workers=0, dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(num_workers=0, dataset=dict(pipeline=test_pipeline))
val_evaluator = dict(calibrate=True)
