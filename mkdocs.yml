site_name: irvg_mm
site_description: Robust visual grounding for MMDetection
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - installing.md
  - Using a model: [predicting.md, starter.md, finetuning.md, exporting.md, serving.md]
  - Data: [converting.md, checking.md, robust.md]
  - Research: [training.md, cluster.md, reproducing.md, evaluating.md, extending.md, zoo.md]
  - Reference: [architecture.md, formats.md, results.md, speed.md, limitations.md, api.md]
  - development.md
