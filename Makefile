PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Without the theme's advertisement of its successor
MKDOCS := NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs
JUPYTER_FLAGS ?= $(if $(filter 0,$(shell id -u)),--allow-root)
# What a GPU machine with the usual scientific packages still lacks, and its Python
WHEELS ?= pydantic chardet xopen platformdirs
GPU_PYTHON ?= 3.12
DOWNLOAD := $(PYTHON) -m pip download --quiet --dest .wheels --constraint constraints.txt \
	--only-binary :all: --python-version $(GPU_PYTHON) \
	--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64

.PHONY: run test notebooks docs serve-docs check-installs check-kernel check-triton gpu gpu-wheels install

run: install
	$(BIN)/cnf train cnf/configs/moons.yaml

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers 2
	$(BIN)/pytest --numprocesses 2 --dist worksteal

notebooks: $(VENV)/installed-notebooks
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks $(JUPYTER_FLAGS)

docs: install
	$(BIN)/python scripts/config_reference.py docs/config.md
	$(MKDOCS) build

serve-docs: install
	$(MKDOCS) serve

check-installs:
	PYTHON=$(PYTHON) scripts/check-installs.sh

check-kernel: install
	PYTHON=$(BIN)/python scripts/check-kernel.sh

check-triton: install
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest-triton triton==3.6.0
	PYTHONPATH=$(VENV)/oldest-triton $(BIN)/pytest tests/flow/test_gpu_compiles.py

gpu:
	PYTHON=$(PYTHON) scripts/gpu.sh

gpu-wheels:
	rm -rf .wheels
	$(DOWNLOAD) $(WHEELS)
	$(DOWNLOAD) --no-deps folx

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) ".[dev]"
	touch $@

$(VENV)/installed-notebooks: $(VENV)/installed
	$(INSTALL) ".[notebooks]"
	touch $@
