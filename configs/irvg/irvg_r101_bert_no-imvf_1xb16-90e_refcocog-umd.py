# Table 3, third row.
_base_ = './irvg_r101_bert_1xb16-90e_refcocog-umd.py'

model = dict(neck=None)
