_base_ = './irvg-plus_r101_bert_1xb8-90e_refcocog-umd.py'

model = dict(
    image_encoder=dict(
        _delete_=True, type='TransformersImageEncoder', pretrained='facebook/dinov2-small', size=448
    ),
    adapter=dict(type='TowerAdapter', width=256),
)
