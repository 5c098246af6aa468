# Every target sets up .venv by itself, but for test-gpu and bench-gpu: they install nothing.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEV := .venv/.installed-dev
# A file's tests share their ranks and their references, so each file stays with one worker.
SUITE := -q -n 2 --dist loadfile
SLOW := $(BIN)/pytest -m slow -q --timeout 7200
# torch's CUDA wheel, in an environment of its own, for the stub driver
STUB_ENV := .venv-stub
STUB := $(STUB_ENV)/.installed
ON_STUB := $(STUB_ENV)/bin/python -m tests.stub
OLDEST ?= .venv-oldest
OLD_READER ?= .venv-old-reader
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: demo test lint sweep census stress test-real test-slurm test-nodes test-install test-oldest test-old-reader test-stub test-gpu bench bench-counts bench-costs bench-diagnosis bench-gpu

demo: $(INSTALLED)
	$(BIN)/ds-tp demo

test: $(DEV)
	$(BIN)/pytest $(SUITE)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# the cases that `test` and `test-stub` leave out, and 200 random ones
sweep: $(DEV) $(STUB)
	$(BIN)/pytest $(SUITE) -m 'slow and not separate' --timeout 7200; on_cpu=$$?; \
	$(ON_STUB) -m pytest $(SUITE) -m slow tests/stub && exit $$on_cpu

# every causal model type of transformers on real ranks; writes the table that `ds-tp models` shows
census: $(DEV)
	$(BIN)/python -m tests.census $(ARGS)

# the CUDA path with no GPU, on x86-64 Linux; needs g++
test-stub: $(STUB)
	$(ON_STUB) -m pytest $(SUITE) --no-loadscope-reorder tests/stub $(ARGS)

# parity, kernels, resume and generation on NCCL; one GPU is enough
test-gpu:
	$(GPU_PYTHON) -m tests.gpu $(ARGS)

# the suite, with each dependency held to the lower bound in setup.cfg; the linters would need a newer rich
test-oldest:
	test -x $(OLDEST)/bin/pip || $(PYTHON) -m venv $(OLDEST)
	sed -nE 's/^ +([a-z0-9_-]+)>=([0-9.]+).*/\1==\2.*/p' setup.cfg > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install -q -c $(OLDEST)/bounds.txt -e '.[test]'
	$(OLDEST)/bin/pytest $(SUITE)

# exports, read by transformers 4.57 in an environment of its own that borrows torch from .venv; downloads SmolLM2-135M
test-old-reader: $(DEV)
	$(BIN)/python -m venv --clear --without-pip $(OLD_READER)
	$(BIN)/pip --python $(OLD_READER)/bin/python install -q --no-compile 'transformers==4.57.*'
	$(BIN)/python -c 'import site; print(*site.getsitepackages())' > $$(echo $(OLD_READER)/lib/*/site-packages)/torch.pth
	OLD_PYTHON=$(OLD_READER)/bin/python $(SLOW) tests/export/test_old_reader.py

# 50 SIGKILLs at random moments of a run
stress: $(DEV)
	$(SLOW) tests/training/test_kills.py

# downloads SmolLM2-135M and its Instruct variant; one case runs over the stub driver
test-real: $(DEV) $(STUB)
	$(SLOW) -s tests/cli/test_real_model.py tests/generation -m separate

# needs root, on Debian
test-slurm: $(DEV)
	command -v slurmctld munged >/dev/null || (apt-get update && apt-get install -y slurm-wlm munge)
	$(SLOW) tests/launch/test_slurm.py

# needs root and iproute2
test-nodes: $(DEV)
	$(SLOW) tests/launch/test_nodes.py

# builds a wheel, and installs it and this git repository into clean environments
test-install: $(DEV)
	$(SLOW) tests/test_install.py

# speed and memory against the peers; the slow link needs root and iproute2
bench: $(DEV)
	$(BIN)/python -m benchmarks.contest

# launches, waits, traffic and peaks over the stub driver, against stock transformers
bench-counts: $(STUB)
	$(ON_STUB) --no-values -m benchmarks.counts $(ARGS)
	$(ON_STUB) --no-values -m benchmarks.peaks $(filter-out --no-stock,$(ARGS))

# Llama-3-8B's and Qwen3-30B-A3B's layers on one GPU, against stock transformers
bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# the meter against the kernel's counters (needs root), its overhead, memory's scaling, the bubble, LoRA, the mixin, post-training, images, checkpoints, dealing, the planner and packing
bench-costs: $(DEV)
	$(BIN)/python -m benchmarks.wire
	$(BIN)/python -m benchmarks.meter_overhead
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.shares
	$(BIN)/python -m benchmarks.bubble
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.mixin
	$(BIN)/python -m benchmarks.post_training
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.dealing
	$(BIN)/python -m benchmarks.plan_speed
	$(BIN)/python -m benchmarks.packing

# advice on runs built to need it (the slow link needs root), the errors of `ds-tp compare`, and a long report
bench-diagnosis: $(DEV)
	$(BIN)/python -m benchmarks.advice
	$(BIN)/python -m benchmarks.compare_errors
	$(BIN)/python -m benchmarks.report_speed

$(INSTALLED): setup.cfg constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(DEV): $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(STUB): setup.cfg
	test -x $(STUB_ENV)/bin/pip || $(PYTHON) -m venv $(STUB_ENV)
	$(STUB_ENV)/bin/pip install -q 'torch==2.14.1' -e '.[datasets,fla,lora,trl]' pytest pytest-timeout pytest-xdist
	touch $@
