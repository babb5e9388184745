PYTHON ?= python3
BIN := .venv/bin

STUDIES ?= label/studies

.PHONY: benchmark install demo label test test-ecosystem test-gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/shiftseg demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-ecosystem: .venv/installed-dev .venv-label/installed .venv-bare/installed
	$(BIN)/pytest tests/ecosystem

test-gpu: .venv/installed-dev
	$(BIN)/pytest tests/gpu

benchmark: .venv/installed .venv-label/installed .venv-peers/installed
	$(BIN)/shiftseg benchmark "$(SCAN)" $(if $(HEAD),--head "$(HEAD)") --all \
		--label-python .venv-label/bin/python --peers-python .venv-peers/bin/python

label: .venv-label/installed
	.venv-label/bin/python -m shared_ops.ecosystem.label_server "$(STUDIES)" $(OPTIONS)

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

# MONAI Label's declared dependencies conflict with ours, so it has an environment of its own.
# It imports pydicom-seg, which imports an alias of pydicom.uid that pydicom 3 has removed.
.venv-label/installed: requirements.txt requirements-label.txt pyproject.toml
	$(PYTHON) -m venv .venv-label
	.venv-label/bin/pip install -r requirements.txt -r requirements-label.txt
	.venv-label/bin/pip install --no-deps monailabel==0.8.5 pydicom-seg==0.4.1 -e .
	cd .venv-label/lib/python*/site-packages/pydicom && \
		echo 'from pydicom.uid import *' > _storage_sopclass_uids.py
	touch $@

.venv-peers/installed: requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -r requirements-peers.txt
	touch $@

# What a packed bundle's metadata names, and not shiftseg.
.venv-bare/installed: requirements.txt
	$(PYTHON) -m venv .venv-bare
	.venv-bare/bin/pip install -r requirements.txt
	touch $@
