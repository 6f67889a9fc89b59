# A short schedule with both towers frozen and cached. The cosine decay spans `max_epochs`.
train_cfg = dict(type='GroundingTrainLoop', max_epochs=2, val_interval=1)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')

optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05, fused=True),
    clip_grad=dict(max_norm=1.0, foreach=True),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', by_epoch=False, eta_min_ratio=0.02),
]
custom_hooks = [dict(type='FreezeTowersHook', epochs=None), dict(type='FeatureCacheHook')]
auto_scale_lr = dict(enable=False, base_batch_size=8)
