# The starter: a small neck and heads on frozen vision-language towers, with per-word verification.
_owlvit = dict(
    pretrained='google/owlvit-base-patch32', revision='cbc355fb364588351c5d51c7f74465e8e7ec6f72'
)
_siglip2 = dict(
    pretrained='google/siglip2-base-patch16-224',
    revision='75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2',
)
_attention_args = dict(num_heads=2, dropout=0.0)

model = dict(
    type='IRVG',
    data_preprocessor=dict(type='GroundingDataPreprocessor', canvas=640, decode_side=640),
    image_encoder=dict(_owlvit, type='OpenRegionEncoder', size=576, describer=_siglip2),
    # To train from scratch, set `lexicon` to the training records.
    text_encoder=dict(_owlvit, type='OpenWordEncoder', describer=_siglip2),
    adapter=dict(type='TowerAdapter', width=32, pool=2),
    neck=dict(_attention_args, type='IMVF', num_stages=2),
    center_head=dict(
        _attention_args,
        type='MRCSHead',
        loss_centerpoint=dict(type='CenterpointLoss', loss_weight=0.1),
    ),
    decoder=dict(
        _attention_args,
        type='MFSDHead',
        queries=dict(type='WordQueries'),
        presence='none',
        several_targets=True,
        singular_weight=0.0,
        num_stages=2,
        hidden_dims=64,
        mixture_weight=0.0,
        loss_existence=dict(type='ExistenceLoss', loss_weight=0.5),
        loss_box=dict(type='BoxLoss', loss_weight=0.1),
    ),
)
