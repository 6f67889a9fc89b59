# The model zoo's starter-coco. docs/starter.md describes how to generate its data.
_base_ = [
    '../_base_/models/irvg-plus_r50_minilm.py',
    '../_base_/datasets/cached.py',
    '../_base_/schedules/schedule_frozen.py',
    '../_base_/default_runtime.py',
]

# No flips: that halves the feature cache, and the expressions already cover left and right.
_train_pipeline = _base_.test_pipeline
train_dataloader = dict(dataset=dict(ann_file='data/starter/train.jsonl', pipeline=_train_pipeline))
train_cfg = dict(max_epochs=1)
val_dataloader = dict(dataset=dict(ann_file='data/starter/calibration.jsonl'))
test_dataloader = dict(dataset=dict(ann_file='data/photos/val.jsonl'))
