# The hooks run the tools in .venv, so requirements-dev.txt is the only place that pins them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: import-linter
        name: import order
        entry: .venv/bin/lint-imports
        language: system
        files: ^irvg_mm/
        pass_filenames: false
