# Table 3, first row. This is our model without the two modules, not VLTVG.
_base_ = './irvg_r101_bert_1xb16-90e_refcocog-umd.py'

model = dict(neck=None, center_head=None)
_base_.train_dataloader.dataset.pipeline.remove(dict(type='MaskReferences', count=3))
