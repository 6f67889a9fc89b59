# starter-coco: a small neck and heads on frozen towers, with DETR's detections as queries.
_attention_args = dict(num_heads=2, dropout=0.0)

model = dict(
    type='IRVG',
    data_preprocessor=dict(type='GroundingDataPreprocessor', canvas=512),
    image_encoder=dict(
        type='DetrImageEncoder',
        pretrained='facebook/detr-resnet-50',
        backbone=dict(
            type='ResNet',
            depth=50,
            out_indices=(3,),
            frozen_stages=1,
            norm_cfg=dict(type='BN', requires_grad=False),
            norm_eval=True,
        ),
        num_objects=24,
    ),
    # A six-layer BERT with an eighth of BERT-base's FLOPs.
    text_encoder=dict(type='BertTextEncoder', pretrained='sentence-transformers/all-MiniLM-L6-v2'),
    adapter=dict(type='TowerAdapter', width=64, pool=2),
    neck=dict(_attention_args, type='IMVF', num_stages=2),
    center_head=dict(
        _attention_args,
        type='MRCSHead',
        loss_centerpoint=dict(type='CenterpointLoss', loss_weight=0.1),
    ),
    decoder=dict(
        _attention_args,
        type='MFSDHead',
        queries=[dict(type='DetrQueries')],
        presence='none',
        num_stages=2,
        hidden_dims=128,
        mixture_weight=0.0,
        loss_existence=dict(type='ExistenceLoss'),
        loss_box=dict(type='BoxLoss', loss_weight=0.1),
    ),
)
