_base_ = './irvg-plus_r101_bert_1xb8-90e_refcocog-umd.py'

_siglip = 'google/siglip2-base-patch16-224'
model = dict(
    image_encoder=dict(
        _delete_=True, type='TransformersImageEncoder', pretrained=_siglip, size=384
    ),
    text_encoder=dict(type='TransformersTextEncoder', pretrained=_siglip),
    adapter=dict(type='TowerAdapter', width=256),
)
