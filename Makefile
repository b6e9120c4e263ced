PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint wheels

demo: .venv/installed
	$(BIN)/prunery demo

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The toolkit's wheel is built from its sdist, so that it names the runtime by version, not by path.
wheels: .venv/installed
	rm -rf dist
	$(BIN)/python -m build --wheel --outdir dist runtime
	$(BIN)/python -m build --outdir dist
	rm dist/*.tar.gz

.venv/installed: pyproject.toml runtime/pyproject.toml hatch_build.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@
