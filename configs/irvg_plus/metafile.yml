Collections:
- Name: IR-VG+
  README: docs/architecture.md
Models:
- Name: starter
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_owlvit_siglip2_starter.py
  Weights: configs/irvg_plus/starter-96e12eb0.pth
  SHA256: 96e12eb05dd212b8fb9107b2bb643b38c0c91e02decd54e59e4252ec887dc0b8
  Results:
  - Task: Visual Grounding
    Dataset: val_hard
    Metrics:
      acc: 78.48
      r_fad: 78.83
      r_mix: 70.96
      t_acc: 83.67
      auroc: 90.02
      grec_precision: 70.87
      acc@0.75: 61.6
      acc@0.9: 20.96
      miou: 68.38
      r_fad/attribute: 83.75
      r_fad/fine-grained: 63.64
      r_fad/noun: 83.33
      r_fad/spatial: 51.11
    Records: 1016
    Photos: 90
    Intervals:
      acc:
      - 72.92
      - 83.16
      r_fad:
      - 75.02
      - 82.19
      r_mix:
      - 67.58
      - 74.13
      t_acc:
      - 80.66
      - 86.3
      auroc:
      - 88.08
      - 91.68
      grec_precision:
      - 67.42
      - 74.09
      acc@0.75:
      - 54.75
      - 68.01
      acc@0.9:
      - 16.48
      - 26.28
      miou:
      - 64.22
      - 72.28
  - Task: Visual Grounding
    Dataset: val
    Metrics:
      acc: 72.77
      r_fad: 98.72
      r_mix: 75.32
      t_acc: 79.84
      auroc: 98.78
      grec_precision: 75.32
      acc@0.75: 56.81
      acc@0.9: 21.99
      miou: 63.78
    Records: 616
    Photos: 165
    Intervals:
      acc:
      - 66.31
      - 78.4
      r_fad:
      - 96.25
      - 99.57
      r_mix:
      - 69.81
      - 80.12
      t_acc:
      - 74.94
      - 83.99
      auroc:
      - 97.88
      - 99.3
      grec_precision:
      - 69.81
      - 80.12
      acc@0.75:
      - 47.86
      - 65.33
      acc@0.9:
      - 15.18
      - 30.75
      miou:
      - 58.58
      - 68.68
- Name: starter-coco
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r50_minilm_starter.py
  Weights: configs/irvg_plus/starter-4ed5fe79.pth
  SHA256: 4ed5fe79893b9fd900b5ca3f6fd64c5d2f6b912f04382d49ebc8e7efa37ab87d
  Results:
  - Task: Visual Grounding
    Dataset: val
    Metrics:
      acc: 66.75
      r_fad: 99.15
      r_mix: 75.97
      t_acc: 93.46
      auroc: 99.78
      grec_precision: 75.97
      acc@0.75: 60.47
      acc@0.9: 39.79
      miou: 62.24
    Records: 616
    Photos: 165
    Intervals:
      acc:
      - 58.35
      - 74.21
      r_fad:
      - 96.8
      - 99.78
      r_mix:
      - 69.37
      - 81.54
      t_acc:
      - 88.89
      - 96.23
      auroc:
      - 99.45
      - 99.91
      grec_precision:
      - 69.37
      - 81.54
      acc@0.75:
      - 52.1
      - 68.27
      acc@0.9:
      - 32.42
      - 47.65
      miou:
      - 55.38
      - 68.64
- Name: irvg-plus_owlvit_siglip2_1xb16-12e_refcoco-mixed-grefcoco
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_owlvit_siglip2_1xb16-12e_refcoco-mixed-grefcoco.py
- Name: irvg-plus_dinov2_bert_1xb8-90e_refcocog-umd
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_dinov2_bert_1xb8-90e_refcocog-umd.py
- Name: irvg-plus_siglip2_1xb8-90e_refcocog-umd
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_siglip2_1xb8-90e_refcocog-umd.py
- Name: irvg-plus_r101_bert_1xb8-90e_flickr30k
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_flickr30k.py
- Name: irvg-plus_r101_bert_1xb8-90e_grefcoco
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_grefcoco.py
- Name: irvg-plus_r101_bert_1xb8-90e_refcoco-plus
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_refcoco-plus.py
- Name: irvg-plus_r101_bert_1xb8-90e_refcoco
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_refcoco.py
- Name: irvg-plus_r101_bert_1xb8-90e_refcocog-f
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_refcocog-f.py
- Name: irvg-plus_r101_bert_1xb8-90e_refcocog-umd
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_refcocog-umd.py
- Name: irvg-plus_r101_bert_1xb8-90e_referit-f
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_referit-f.py
- Name: irvg-plus_r101_bert_1xb8-90e_referit
  In Collection: IR-VG+
  Config: configs/irvg_plus/irvg-plus_r101_bert_1xb8-90e_referit.py
