PYTHON ?= python3
BIN := .venv/bin
SOURCE := $(abspath src)
OLDEST_TRITON := .venv/triton-oldest
# Other people's Triton kernels, which tests tune and serve. Only their code is wanted, not their dependencies.
LIBRARIES := .venv/triton-libraries
# Test processes share the cores, so the idle threads of OpenMP and of numpy's BLAS must not spin.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q
# Each of the many processes that tests start would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install tune test test-newest test-oldest test-avx2 test-torch lint

install: .venv/installed

tune: install
	$(BIN)/python scripts/tune.py --op relu

test: lint test-newest test-oldest

test-newest: install
	PYTHONPATH=$(SOURCE):$(abspath $(LIBRARIES)) $(PYTEST) -n 2 --dist worksteal

test-oldest: install
	if [ -d $(OLDEST_TRITON) ]; then PYTHONPATH=$(SOURCE):$(abspath $(OLDEST_TRITON)):$(abspath $(LIBRARIES)) $(PYTEST) \
		-m "triton and not any_triton and not gpu" $$(grep -rl --include='test_*.py' mark.triton tests | sort); fi

# The same with AVX-512 and AMX hidden from torch and its libraries. The tests then hide them from LLVM too.
test-avx2:
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 $(MAKE) test

# Inductor's hooks and the dispatcher's keys are private, and differ between releases of torch.
test-torch: install
	test -d .venv/torch-$(TORCH) || $(BIN)/pip install -q --target .venv/torch-$(TORCH) torch==$(TORCH)
	PYTHONPATH=$(SOURCE):$(abspath .venv/torch-$(TORCH)) $(PYTEST) tests/kernels/inductor tests/kernels/dispatch tests/kernels/factory/test_graphs.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@# import-linter skips a folder with no __init__.py, which kernels/ must be, so it reads a copy that has one.
	rm -rf .venv/linted && mkdir .venv/linted && cp -RL src/foretune .venv/linted/
	touch .venv/linted/foretune/kernels/__init__.py
	PYTHONPATH=.venv/linted $(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml constraints.txt Makefile
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	if [ "$$(uname)" = Linux ]; then $(BIN)/pip install -q --upgrade --no-deps --target $(OLDEST_TRITON) triton==3.6.0; fi
	$(BIN)/pip install -q --upgrade --no-deps --target $(LIBRARIES) fla-core==0.6.2 einops liger-kernel==0.8.7
	touch $@
