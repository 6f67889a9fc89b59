_base_ = [
    '../_base_/models/irvg-plus_r101_bert.py',
    '../_base_/datasets/refcoco-plus.py',
    '../_base_/schedules/schedule_90e.py',
    '../_base_/default_runtime.py',
]

train_dataloader = dict(
    batch_size=8, dataset=dict(false_alarms=['swap', 'edit'], texts_per_photo=4)
)
val_dataloader = dict(dataset=dict(false_alarms=['swap', 'edit'], false_alarm_ratio=0.2))
val_evaluator = dict(calibrate=True)
auto_scale_lr = dict(base_batch_size=8)
