# The paper's architecture with a few thousand weights, and every kind of state to resume.
_base_ = 'irvg_mm::irvg/irvg_tiny_shapes.py'

_small_transformer = dict(num_heads=2, hidden_dims=8)
model = dict(
    image_encoder=dict(
        _small_transformer,
        backbone=dict(
            base_channels=2, num_stages=2, strides=(2, 2), dilations=(1, 1), out_indices=(1,)
        ),
        in_channels=4,
        embed_dims=8,
    ),
    text_encoder=dict(architecture=dict(hidden_size=8, intermediate_size=8, num_attention_heads=2)),
    neck=dict(num_heads=2, num_stages=1),
    center_head=dict(num_heads=2),
    decoder=dict(_small_transformer, num_queries=3),
)
train_dataloader = dict(batch_size=2, dataset=dict(num_scenes=6))
val_dataloader = dict(dataset=dict(num_scenes=2))
train_cfg = dict(max_epochs=2)
optim_wrapper = dict(
    optimizer=dict(lr=1e-2), paramwise_cfg=dict(custom_keys=dict(text_encoder=dict(lr_mult=0.5)))
)
param_scheduler = None
custom_hooks = [dict(type='EMAHook', momentum=0.5)]
log_level = 'WARNING'
