Collections:
  - Name: IR-VG
    Metadata:
      Architecture: [ResNet, DETR encoder, BERT, IMVF, MRCS, MFSD]
    README: docs/zoo.md

Models:
  - Name: irvg_r101_bert_1xb16-90e_flickr30k
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_flickr30k.py
  - Name: irvg_r101_bert_1xb16-90e_refcoco-plus
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_refcoco-plus.py
  - Name: irvg_r101_bert_1xb16-90e_refcoco
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_refcoco.py
  - Name: irvg_r101_bert_1xb16-90e_refcocog-f
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_refcocog-f.py
  - Name: irvg_r101_bert_1xb16-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_refcocog-umd.py
  - Name: irvg_r101_bert_1xb16-90e_referit-f
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_referit-f.py
  - Name: irvg_r101_bert_1xb16-90e_referit
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_referit.py
  - Name: irvg_r101_bert_no-imvf-no-mrcs_1xb16-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_no-imvf-no-mrcs_1xb16-90e_refcocog-umd.py
  - Name: irvg_r101_bert_no-imvf_1xb16-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_no-imvf_1xb16-90e_refcocog-umd.py
  - Name: irvg_r101_bert_no-masking_1xb16-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_no-masking_1xb16-90e_refcocog-umd.py
  - Name: irvg_r101_bert_no-mrcs_1xb16-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_no-mrcs_1xb16-90e_refcocog-umd.py
  - Name: irvg_r101_bert_4xb4-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_4xb4-90e_refcocog-umd.py
  - Name: irvg_r101_bert_8xb2-90e_refcocog-umd
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_8xb2-90e_refcocog-umd.py
  - Name: irvg_r101_bert_1xb16-90e_refcoco-mixed
    In Collection: IR-VG
    Config: configs/irvg/irvg_r101_bert_1xb16-90e_refcoco-mixed.py
