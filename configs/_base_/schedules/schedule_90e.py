train_cfg = dict(type='GroundingTrainLoop', max_epochs=90, val_interval=1)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')

optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=3e-4, weight_decay=1e-4, fused=True),
    clip_grad=dict(max_norm=0.1, foreach=True),
    paramwise_cfg=dict(
        custom_keys=dict(image_encoder=dict(lr_mult=1 / 30), text_encoder=dict(lr_mult=1 / 30))
    ),
)
param_scheduler = [dict(type='MultiStepLR', by_epoch=True, milestones=[60], gamma=0.1)]
custom_hooks = [dict(type='FreezeTowersHook', epochs=10)]
auto_scale_lr = dict(enable=False, base_batch_size=16)
