PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One more than there are cores, since many tests wait for another process.
JOBS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

.PHONY: campaign docs servers bench demo test test-slow sweep generated soak upstream installs api release-databases lint

demo: $(VENV)/.installed
	$(BIN)/outlive demo

test: $(VENV)/.installed
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m 'not slow' $(ARGS)

# etcd and SeaweedFS, for the tests of failover and of S3. Without them those are skipped.
servers: $(VENV)/.installed
	test -x $(VENV)/servers/bin/weed || micromamba create -qy -p $(abspath $(VENV))/servers -c conda-forge etcd seaweedfs
	ln -sf ../servers/bin/etcd ../servers/bin/weed $(BIN)/

test-slow: $(VENV)/.installed
	$(BIN)/pytest -n auto -m slow $(ARGS)

sweep: $(VENV)/.installed
	$(BIN)/outlive conformance --sweep --controls $(ARGS)

# The generated programs of `make test-slow`, but many more, and from another seed each time.
SEED ?= $(shell date +%s)
COUNT ?= 200
generated: $(VENV)/.installed
	OUTLIVE_GENERATED_SEED=$(SEED) OUTLIVE_GENERATED_COUNT=$(COUNT) \
		$(BIN)/pytest -n auto --timeout 0 conformance/tests/test_generated.py $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python -m outlive_conformance.soak $(ARGS)

# More than 20,000 kills from one seed, which takes hours.
SOAK = $(BIN)/python -m outlive_conformance.soak --kill-every 0.05
campaign: $(VENV)/.installed
	$(BIN)/outlive conformance --sweep --sample 0.1 --seed $(SEED)
	OUTLIVE_GENERATED_SEED=$(SEED) OUTLIVE_GENERATED_COUNT=120 \
		$(BIN)/pytest -n auto --timeout 0 conformance/tests/test_generated.py -k killed
	$(SOAK) --backend postgres --runs 3000 --seed $(SEED)1
	$(SOAK) --backend sqlite --runs 3000 --rounds 2 --seed $(SEED)2
	$(SOAK) --backend sqlite --runs 300 --rounds 85 --seed $(SEED)000

upstream: $(VENV)/.installed
	@failed=0; for script in $(filter-out %/common.py %_plugin.py,$(wildcard conformance/upstream/*.py)); do \
		$(BIN)/python $$script || failed=1; done; exit $$failed

bench: $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[bench]'
	$(BIN)/python conformance/benchmarks $(ARGS)

installs: $(VENV)/.installed
	$(BIN)/python conformance/installs.py $(ARGS)

api: $(VENV)/.installed
	$(BIN)/python conformance/tests/support/public_api.py

release-databases: $(VENV)/.installed
	$(BIN)/python conformance/tests/support/release.py

docs: $(VENV)/.installed
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml .ci/tested.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Outlive needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c .ci/tested.txt --editable '.[dev]'
	touch $@
