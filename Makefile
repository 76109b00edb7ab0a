PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# The astronaut Eileen Collins: a public-domain photo by NASA, which lies inside scikit-image's wheel.
PHOTO = $$($(BIN)/python -c "import skimage.data as data; print(data.data_dir)")/astronaut.png

# The install compiles no bytecode, so each first import must keep its own.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench setup

# With another model: make demo MODEL=tiny-yolov2-trial3-noBatch.cfg NAMES=voc
demo: setup
	$(BIN)/fyolo predict "$(PHOTO)" $(if $(MODEL),--model "$(MODEL)") $(if $(NAMES),--names "$(NAMES)") --out runs/demo

# Each worker imports torch and every runtime, so memory limits their number. For one: PYTEST_ARGS="-n 0"
test: setup
	$(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a part of it: make bench BENCH_ARGS="papers --only @224". Only the second command needs an idle machine.
bench: setup
	@$(BIN)/python -m benchmarks.suite --prepare $(BENCH_ARGS)
	@$(BIN)/python -m benchmarks.suite $(BENCH_ARGS)

setup: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip is upgraded first, as older ones cannot read dependency groups.
# Most of torch is never imported, so compiling its bytecode would only lengthen the wait.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --upgrade pip
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable ".[all]" --group dev --group bench
	touch $@
