# Every target sets up its own virtual environment. CUDA=cuda12, CUDA=cuda13 or CUDA= overrides
# the extras, which otherwise follow the driver.
PYTHON ?= python3
VENV ?= .venv
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' \
	| awk 'NR == 1 && $$1 >= 12 { print $$1 == 12 ? "cuda12" : "cuda13" }')
BIN := $(VENV)/bin
READY := $(VENV)/ready-$(or $(CUDA),cpu)
PYTEST = $(BIN)/python -m pytest $(if $(CUDA),--gpu)
DEVICE := $(if $(CUDA),gpu,cpu)

# uv installs several times faster than pip, but does not read pip's settings.
INDEX = $${PIP_INDEX_URL:-$$($(BIN)/python -m pip config get global.index-url 2>/dev/null)}
INSTALL = index="$(INDEX)"; env $${index:+UV_DEFAULT_INDEX="$$index"} \
	$(BIN)/uv pip install --quiet --python $(BIN)/python
# Modules are compiled on their first import, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-ucx lint soak sanitize benchmark

install: $(READY)

demo: $(READY)
	$(BIN)/mgknn demo

# Much of the time is spent waiting, so there are more processes than a small machine has cores.
# Each takes whole files, whose tests share clusters, in the order that tests/conftest.py gives.
test: $(READY)
	$(PYTEST) -n $(if $(CUDA),2,4) --dist loadfile --no-loadscope-reorder $(ARGS)

# UCX changes how bytes move and how a connection opens, breaks or hangs. So it gets the tests marked
# `comms`: large and concurrent messages, workers that die, freeze, join or leave, cancelled calls,
# and exits. What mgknn decides about a failure is the same on any transport.
# Installing UCX takes Dask back to the version that it pins. UCX listens on every interface, so
# the tests run in a network namespace that has only loopback.
test-ucx: $(READY)
	$(INSTALL) --editable ".[ucx$(or $(CUDA:cuda%=%),13)]"
	unshare --map-root-user --net $(PYTEST) -n 3 --dist worksteal --transport ucx -m comms $(ARGS) \
		tests/faults tests/cluster tests/exchange

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	for device in $(sort cpu $(DEVICE)); do for run in matrix random writers exits; do \
		$(BIN)/python -m tests.soak $$run --device $$device $(ARGS) || exit; done; done

# Needs compute-sanitizer, from the CUDA toolkit.
sanitize: $(READY)
	for tool in memcheck racecheck synccheck initcheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m tests.sanitize || exit; done

benchmark: $(READY)
	$(BIN)/python benchmarks/search.py

# The import compiles the bulk of what is used once, where the tests' processes would each do it.
$(READY): pyproject.toml | $(BIN)/uv
	$(INSTALL) --group test --group lint --group notebooks \
		$(if $(CUDA),--editable ".[$(CUDA)]",--group nvrtc --editable .)
	$(BIN)/python -c 'import dask.dataframe; from mgknn import *'
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "uv>=0.7"
