# 3.14 until ONNX Runtime and simplejpeg have builds for 3.15.
PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
EXTRAS := ultralytics,mmseg,export,geo,examples,dev

.PHONY: demo test lint bench test-onedl test-early-yolo gpu

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py $(if $(DATA),--data "$$DATA")

test: $(VENV)/.everything
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile --durations 10

lint: $(VENV)/.everything
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.everything
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(VENV)/.everything
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python -m benchmarks.gpu

# The MMSegmentation adapter against the onedl fork, which cannot share an environment with upstream.
test-onedl: .venv-onedl/.ready
	OMP_NUM_THREADS=1 .venv-onedl/bin/python -m pytest -q tests/mmseg_adapter

# Each way to start training, on an Ultralytics whose MuSGD refuses 3-D weights.
test-early-yolo: $(VENV)/.everything $(VENV)/ultralytics-8.4.60
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(VENV)/ultralytics-8.4.60) $(BIN)/python -m pytest -q \
		tests/ultralytics_adapter/test_life.py -k "muon or resumes or (each_gpu and patched) or command_trains"

$(VENV)/ultralytics-%: | $(BIN)/python
	$(BIN)/pip install -q --no-deps --no-compile --target $@ ultralytics==$*
	$(BIN)/pip install -q --no-compile --target $@ polars  # which later releases no longer need

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[examples]"
	touch $@

$(VENV)/.everything: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$(EXTRAS)]"
	touch $(VENV)/.examples $@

.venv-onedl/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-onedl
	.venv-onedl/bin/pip install -q --no-compile -e ".[geo]" onnx torchvision onedl-mmsegmentation onedl-mmcv onedl-mmengine pytest hypothesis
	touch $@
