# The paper's architecture, small enough to train on generated scenes in minutes on a CPU.
_base_ = ['../_base_/datasets/shapes.py', '../_base_/default_runtime.py']

_vocabulary = """
    a above at below blue bottom bottommost circle dot green large left leftmost of on purple red
    right rightmost small square the top topmost triangle white with without yellow
""".split()  # noqa: SIM905
_attention_args = dict(num_heads=4, dropout=0.0)

model = dict(
    type='IRVG',
    data_preprocessor=dict(type='GroundingDataPreprocessor', canvas=96),
    image_encoder=dict(
        _attention_args,
        type='DetrImageEncoder',
        pretrained=None,
        backbone=dict(
            type='ResNet',
            depth=18,
            base_channels=16,
            num_stages=3,
            strides=(1, 2, 2),
            dilations=(1, 1, 1),
            out_indices=(2,),
            norm_eval=False,
        ),
        embed_dims=64,
        num_layers=1,
        hidden_dims=128,
        add_positions=True,
    ),
    text_encoder=dict(
        type='BertTextEncoder',
        pretrained=None,
        tokenizer=_vocabulary,
        architecture=dict(
            model_type='bert',
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=1,
            num_attention_heads=4,
            max_position_embeddings=40,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            initializer_range=0.1,
        ),
    ),
    neck=dict(_attention_args, type='IMVF', num_stages=2),
    center_head=dict(
        _attention_args, type='MRCSHead', loss_centerpoint=dict(type='CenterpointLoss')
    ),
    decoder=dict(
        _attention_args,
        type='MFSDHead',
        num_stages=2,
        num_queries=1,
        hidden_dims=128,
        loss_existence=dict(type='ExistenceLoss'),
        loss_box=dict(type='BoxLoss'),
    ),
)

train_cfg = dict(type='GroundingTrainLoop', max_epochs=5, val_interval=1)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=1e-4, fused=True),
    clip_grad=dict(max_norm=1.0, foreach=True),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=100),
    dict(type='CosineAnnealingLR', begin=3, end=5, eta_min=2e-5, convert_to_iter_based=True),
]
auto_scale_lr = dict(enable=False, base_batch_size=8)
