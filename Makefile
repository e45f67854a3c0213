PYTHON ?= python3
BIN := .venv/bin

.PHONY: test unit lint demo

test: lint unit

# The tests start hundreds of processes, which should neither fight for cores nor each compile the package.
unit: .venv/ready
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# bisect exits 1 when it finds something, which is the point here.
demo: .venv/ready
	$(BIN)/dispatchdbg run -o demo.arrow examples/train.py
	$(BIN)/dispatchdbg bisect demo.arrow; test $$? -eq 1

# pip compiles every file on one core. A file that does not compile here is one for a later Python.
.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -r requirements-dev.txt -e .
	$(BIN)/python -m compileall -qq -j0 -x '/site-packages/.*/tests/' .venv/lib || true
	touch $@
