model = dict(
    type='IRVG',
    data_preprocessor=dict(type='GroundingDataPreprocessor', canvas=640),
    image_encoder=dict(
        type='DetrImageEncoder',
        # Trained on COCO, so it has seen RefCOCO's test images: see docs/architecture.md.
        pretrained='facebook/detr-resnet-101',
        backbone=dict(
            type='ResNet',
            depth=101,
            out_indices=(3,),
            frozen_stages=1,
            norm_cfg=dict(type='BN', requires_grad=False),
            norm_eval=True,
        ),
    ),
    text_encoder=dict(
        type='BertTextEncoder', pretrained='google-bert/bert-base-uncased', max_tokens=40
    ),
    neck=dict(type='IMVF', num_stages=4, merge='max'),
    center_head=dict(
        type='MRCSHead', loss_centerpoint=dict(type='CenterpointLoss', loss_weight=5.0)
    ),
    decoder=dict(
        type='MFSDHead',
        num_stages=4,
        num_queries=10,
        mixture_weight=1.0,
        loss_existence=dict(type='ExistenceLoss', loss_weight=1.0),
        loss_box=dict(type='BoxLoss', loss_weight=2.0),  # multiplies 3 * GIoU + 7 * L1
    ),
)
