PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-kernels test-oldest sanitize gpu-check lint install

demo: install
	$(BIN)/python examples/digits.py

# One thread for each worker: OpenMP's threads spin, so sharing a core slows them badly.
test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

# The vector width that `make test` leaves out. Without AVX-512, pairs of AVX2 vectors stand in.
OTHER_WIDTH = $(if $(shell grep -s -m1 avx512f /proc/cpuinfo),ATEN_CPU_CAPABILITY=avx2,CXX="g++ -DTREMULA_LANES=16")
KERNEL_TESTS = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 tests/test_kernels -k "not inductor"

test-kernels: install
	$(OTHER_WIDTH) $(KERNEL_TESTS)

# The oldest PyTorch, laid over the environment. It shares the newest's CUDA libraries.
OLDEST := .venv/oldest
OLDEST_TESTS = tests/test_promises tests/test_cuda tests/test_compile/test_calls.py \
	$(addprefix tests/test_engine/test_,versions.py precision.py compiling.py loops.py calls.py) \
	tests/test_kernels/test_attention_forms.py tests/test_kernels/test_replay.py \
	tests/test_poptorch/test_operators.py

test-oldest: $(OLDEST)/installed
	PYTHONPATH=$(abspath $(OLDEST)) OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 \
	--dist worksteal $(OLDEST_TESTS) -k "not inductor and not compiled or test_versions or known_faults"

$(OLDEST)/installed: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(OLDEST) \
	'torch==2.11.*' 'torchvision==0.26.*' 'triton==3.6.*'
	ln -sfn $(abspath .venv)/lib/python*/site-packages/nvidia $(OLDEST)/nvidia
	touch $@

# Installs nothing, so it needs no network. CHECK="--device cpu" rehearses it.
gpu-check:
	PYTHONPATH=$(abspath src):$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(CHECK)

sanitize: install
	CXX="g++ -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(KERNEL_TESTS) --deselect tests/test_kernels/test_arena.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
