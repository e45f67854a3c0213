PYTHON ?= python3
BIN := .venv/bin

CONDA ?= micromamba
# TORCH-PYTHON-DEPENDENCIES. Each is a target too, as in `make matrix-2.12-3.11-newest`.
MATRIX ?= 2.6-3.11-oldest 2.9-3.11-oldest 2.10-3.14-newest 2.14-3.13-newest
# What depends most on the small dependencies, and with it what depends most on torch and Python.
QUICK := $(patsubst %,tests/unit/test_%.py,versions gpu_traces show digests diff)
SLICE := $(QUICK) $(patsubst %,tests/unit/test_%.py,recording replay modern classified_ops transparency threads regions native rows)
# These run again through the dispatch mode.
RECORDER := $(patsubst %,tests/unit/test_%.py,recording transparency threads modern long_runs endings launching)
PYTEST := -m pytest -q -p no:cacheprovider
IN_PARALLEL := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
export DISPATCHDBG_CXXFLAGS ?= -Wall -Wextra -Werror

.PHONY: test unit lint sanitize demo oldest matrix

test: lint unit

# The tests start hundreds of processes, which should neither fight for cores nor each compile the package.
unit: .venv/ready
	$(BIN)/python -c 'from dispatchdbg.record.native import library; library.load(insist=True)'
	$(IN_PARALLEL)
	DISPATCHDBG_RECORDER=python $(IN_PARALLEL) $(RECORDER)

# The native front end under threads. torch and Python are not instrumented, so only its own races can show.
sanitize: export DISPATCHDBG_CXXFLAGS := -fsanitize=thread -g
sanitize: .venv/ready
	setarch -R env LD_PRELOAD=$$($(CXX) -print-file-name=libtsan.so) TSAN_OPTIONS="ignore_noninstrumented_modules=1" \
		CXX="env -u LD_PRELOAD $(CXX)" OMP_NUM_THREADS=1 $(BIN)/python -m tests.crowd 40

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror dispatchdbg/record/native/csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The oldest small dependencies, in front of the development environment's own.
oldest: .venv/oldest/ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python $(PYTEST) $(QUICK)

.venv/oldest/ready: requirements-oldest.txt .venv/ready
	rm -rf $(@D)
	$(BIN)/python -m pip install -q --no-warn-conflicts --target $(@D) -r $<
	touch $@

matrix: $(addprefix matrix-,$(MATRIX))

matrix-%: build/matrix/%/ready
	OMP_NUM_THREADS=1 $(<D)/bin/python -m dispatchdbg doctor
	OMP_NUM_THREADS=1 $(<D)/bin/python $(PYTEST) $(SLICE)

# conda-forge has a small CPU build of each torch, and every Python. The rest comes from pip, as it does for a user.
part = $(word $1,$(subst -, ,$*))
.PRECIOUS: build/matrix/%/ready
build/matrix/%/ready: pyproject.toml requirements-oldest.txt
	rm -rf $(@D)
	$(CONDA) create -q -y -p $(CURDIR)/$(@D) -c conda-forge 'pytorch=$(call part,1).*=cpu_mkl*' python=$(call part,2) pip
	$(@D)/bin/python -m pip install -q -e . pytest expecttest $(if $(filter oldest,$(call part,3)),-r requirements-oldest.txt)
	touch $@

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
