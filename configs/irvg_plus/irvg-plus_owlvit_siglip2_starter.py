# The model zoo's starter. docs/starter.md describes how to generate its data.
_base_ = [
    '../_base_/models/irvg-plus_owlvit_siglip2.py',
    '../_base_/datasets/cached.py',
    '../_base_/schedules/schedule_frozen.py',
    '../_base_/default_runtime.py',
]

_train_file = 'data/starter/train.jsonl'
_pipeline = [dict(type='ResizeLongSide', size=640), dict(type='PackGroundingInputs')]
_lexicon_files = [
    _train_file,
    'data/photos/train_text_only.jsonl',
    'data/photos/train_flickr.jsonl',
]

model = dict(text_encoder=dict(lexicon=_lexicon_files))
train_dataloader = dict(dataset=dict(ann_file=_train_file, pipeline=_pipeline))
val_dataloader = dict(dataset=dict(ann_file='data/starter/calibration.jsonl', pipeline=_pipeline))
test_dataloader = dict(dataset=dict(ann_file='data/photos/val_hard.jsonl', pipeline=_pipeline))
train_cfg = dict(max_epochs=3)
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(flat_decay_mult=0))
