_base_ = [
    '../_base_/models/irvg-plus_r101_bert.py',
    '../_base_/datasets/refcocog-umd.py',
    '../_base_/schedules/schedule_90e.py',
    '../_base_/default_runtime.py',
]

train_dataloader, val_dataloader = _base_.plus.train, _base_.plus.val
val_evaluator = dict(calibrate=True)
auto_scale_lr = dict(base_batch_size=_base_.plus.train.batch_size)
