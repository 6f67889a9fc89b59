# A template for your own records: see docs/training.md.
_base_ = [
    '../_base_/models/irvg_r101_bert.py',
    '../_base_/datasets/custom.py',
    '../_base_/schedules/schedule_90e.py',
    '../_base_/default_runtime.py',
]
