# Every target sets up its own virtual environment. CUDA=cuda12, CUDA=cuda13 or CUDA= overrides
# the extras, which otherwise follow the driver.
PYTHON ?= python3
VENV ?= .venv
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' \
	| awk 'NR == 1 && $$1 >= 12 { print $$1 == 12 ? "cuda12" : "cuda13" }')
BIN := $(VENV)/bin
READY := $(VENV)/ready-$(or $(CUDA),cpu)
PYTEST = $(BIN)/pytest -n 2 --dist worksteal $(if $(CUDA),--gpu) $(ARGS)
DEVICE := $(if $(CUDA),gpu,cpu)

.PHONY: demo test test-ucx lint soak sanitize benchmark

demo: $(READY)
	$(BIN)/mgknn demo

test: $(READY)
	$(PYTEST)

# Installing UCX takes Dask back to the version that it pins. UCX listens on every interface, so
# the tests run in a network namespace that has only loopback.
test-ucx: $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[ucx$(or $(CUDA:cuda%=%),13)]"
	unshare --map-root-user --net $(PYTEST) -n 3 --transport ucx \
		tests/faults tests/cluster/test_shards.py tests/cluster/test_batching.py
	unshare --map-root-user --net $(PYTEST) -k ucx tests/exchange/test_transports.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	for device in $(sort cpu $(DEVICE)); do for run in matrix random exits; do \
		$(BIN)/python -m tests.soak $$run --device $$device $(ARGS) || exit; done; done

# Needs compute-sanitizer, from the CUDA toolkit.
sanitize: $(READY)
	for tool in memcheck racecheck synccheck initcheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(BIN)/python -m tests.sanitize || exit; done

benchmark: $(READY)
	$(BIN)/python benchmarks/search.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group test --group lint --group notebooks \
		$(if $(CUDA),--editable ".[$(CUDA)]",--group nvrtc --editable .)
	touch $@
