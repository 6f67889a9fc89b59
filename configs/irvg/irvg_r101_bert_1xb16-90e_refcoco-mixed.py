_base_ = [
    '../_base_/models/irvg_r101_bert.py',
    '../_base_/datasets/refcoco-mixed.py',
    '../_base_/schedules/schedule_90e.py',
    '../_base_/default_runtime.py',
]
