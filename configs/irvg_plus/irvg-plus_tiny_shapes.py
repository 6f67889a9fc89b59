# IR-VG+, tiny, on generated scenes: the demo's model.
_base_ = '../irvg/irvg_tiny_shapes.py'

model = dict(decoder=dict(queries=dict(type='PeakQueries'), presence='none'))
val_evaluator = dict(calibrate=True)
train_cfg = dict(max_epochs=4)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=100),
    dict(type='CosineAnnealingLR', begin=2, end=4, eta_min=2e-5, convert_to_iter_based=True),
]
