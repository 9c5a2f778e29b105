PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
JUPYTER_FLAGS ?= $(if $(filter 0,$(shell id -u)),--allow-root)

.PHONY: run test notebooks docs check-installs check-kernel install

run: install
	$(BIN)/cnf train cnf/configs/moons.yaml

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

notebooks: $(VENV)/installed-notebooks
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks $(JUPYTER_FLAGS)

docs: install
	$(BIN)/python scripts/config_reference.py docs/config.md

check-installs:
	PYTHON=$(PYTHON) scripts/check-installs.sh

check-kernel: install
	PYTHON=$(BIN)/python scripts/check-kernel.sh

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) ".[dev]"
	touch $@

$(VENV)/installed-notebooks: $(VENV)/installed
	$(INSTALL) ".[notebooks]"
	touch $@
