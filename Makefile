PYTHON ?= python3
BIN := .venv/bin
DEVICE := cuda

.PHONY: demo test test-unit test-gpu lint docs install

demo: install
	@$(BIN)/irvg demo

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

test-unit: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not integration"

# BIN=DIRECTORY names the Python of an environment that has the packages; nothing is installed then.
test-gpu: $(if $(filter .venv/bin,$(BIN)),.venv/.installed-dev)
	$(BIN)/python -m pytest -v tests/devices tests/models/test_open_vocabulary.py \
		tests/apis/test_finetune.py --device $(DEVICE)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

install: .venv/.installed

.venv/.installed: requirements.txt setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 or later is needed: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
# opencv-python needs libGL, which servers often lack.
	$(BIN)/python -c 'import cv2' 2>/dev/null || \
		$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless
	@touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	@touch $@
