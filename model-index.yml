Import:
  - configs/irvg/metafile.yml
  - configs/irvg_plus/metafile.yml
