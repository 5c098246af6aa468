# Every target sets up .venv by itself.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEV := .venv/.installed-dev
SLOW := $(BIN)/pytest -m slow -q --timeout 7200

.PHONY: demo test lint sweep stress test-real test-slurm test-nodes test-install bench bench-costs

demo: $(INSTALLED)
	$(BIN)/ds-tp demo

test: $(DEV)
	$(BIN)/pytest -q

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# 200 random models, batches and layouts against one process
sweep: $(DEV)
	$(SLOW) tests/test_property.py

# 50 SIGKILLs at random moments of a run
stress: $(DEV)
	$(SLOW) tests/test_kills.py

# downloads SmolLM2-135M and its Instruct variant
test-real: $(DEV)
	$(SLOW) -s tests/test_real_model.py tests/test_generate.py

# needs root, on Debian
test-slurm: $(DEV)
	command -v slurmctld munged >/dev/null || (apt-get update && apt-get install -y slurm-wlm munge)
	$(SLOW) tests/cluster/test_slurm.py

# needs root and iproute2
test-nodes: $(DEV)
	$(SLOW) tests/cluster/test_nodes.py

# builds a wheel, and installs it and this git repository into clean environments
test-install: $(DEV)
	$(SLOW) tests/test_install.py

# speed and memory against the peers; the slow link needs root and iproute2
bench: $(DEV)
	$(BIN)/python -m benchmarks.contest

# the meter against the kernel's counters (needs root), its overhead, memory's scaling, checkpoints and the planner
bench-costs: $(DEV)
	$(BIN)/python -m benchmarks.wire
	$(BIN)/python -m benchmarks.meter_overhead
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.plan_speed

$(INSTALLED): setup.cfg constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(DEV): $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
