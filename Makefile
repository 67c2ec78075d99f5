# The front door to the CMake build. README.md lists the targets.
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# PyTorch is large, so what comes from pip is shared between checkouts.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/halfstep
VENV = $(CACHE)/venv
PYTHON ?= $(VENV)/bin/python
CUDNN_FRONTEND ?= $(CACHE)/cudnn-frontend-1.18.0/include
MAKEFLAGS += --no-print-directory
C_FILES = $(shell find include src cli tests bench examples -name '*.[ch]')
CUDA_FILES = $(wildcard $(addprefix src/backend/cuda/*.,cu cuh cpp))

# $(call build,folder,CMake options)
build = cmake -S . -B $(1) --log-level=WARNING $(CMAKE_FLAGS) $(2) >/dev/null && \
        cmake --build $(1) -j $(JOBS)

.PHONY: all cuda demo test test-arm test-casts test-gpu lint format bench bench-gpu python clean

all:
	@scripts/install-packages build
	@$(call build,build)

cuda: $(CUDNN_FRONTEND)
	@scripts/install-packages build
	@$(call build,build,-DHALFSTEP_CUDA=ON -DCUDNN_FRONTEND_INCLUDE=$(CUDNN_FRONTEND))

# NVIDIA ships these headers in a wheel.
$(CACHE)/cudnn-frontend-%/include:
	@scripts/install-packages cuda
	python3 -m pip install -q --no-deps --target $(@D) nvidia-cudnn-frontend==$*

demo: all
	@rm -rf build/demo
	@cat README.md docs/*.md include/halfstep/*.h src/*/*.c src/tensor/ops/*.c > build/demo.txt
	build/halfstep train build/demo.txt --steps 1500 --lr 3e-3 --eval-every 500 --sample 400 --out build/demo

python:
	@scripts/install-packages test
ifeq ($(PYTHON),$(VENV)/bin/python)
	@cmp -s tests/requirements.txt $(VENV)/requirements.txt || { \
	    echo "Installing PyTorch and pytest into $(VENV)" && python3 -m venv $(VENV) && \
	    $(PYTHON) -m pip install -q -r tests/requirements.txt && cp tests/requirements.txt $(VENV); }
endif

test: python
	@$(call build,build,-DHALFSTEP_TESTS=ON)
	@$(call build,build/sanitized,-DHALFSTEP_TESTS=ON -DHALFSTEP_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug)
	cd build && ctest --output-on-failure -j $(JOBS)
	cd build/sanitized && ctest --output-on-failure -j $(JOBS)
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q

# The NEON path, cross-compiled and run under qemu-user.
test-arm:
	@scripts/install-packages arm
	@$(call build,build/arm,-DHALFSTEP_TESTS=ON -DCMAKE_TOOLCHAIN_FILE=cmake/aarch64.cmake)
	cd build/arm && ctest --output-on-failure -j $(JOBS) -E portable

# All 2^32 fp32 values to each narrow format, and arrays of over 2^31 elements, which take 9 GB.
test-casts: python
	@$(call build,build,-DHALFSTEP_TESTS=ON)
	for isa in avx512bf16 avx512 avx2 neon portable; do \
	    echo $$isa; build/tests/kernels_casts all $$isa || [ $$? = 77 ] || exit 1; done

# Without nvcc or without a GPU, these tests are reported as skipped.
test-gpu: python $(if $(shell command -v nvcc),cuda)
	@$(call build,build,-DHALFSTEP_TESTS=ON)
	cd build && ctest --output-on-failure -R cuda
	$(PYTHON) -m pytest -q -rs -k cuda

lint: python
	@scripts/install-packages lint
	@cmake -S . -B build/lint --log-level=WARNING -DHALFSTEP_TESTS=ON >/dev/null
	clang-format --dry-run --Werror $(C_FILES) $(CUDA_FILES)
	printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/lint
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check

format: python
	clang-format -i $(C_FILES) $(CUDA_FILES)
	$(PYTHON) -m ruff format

bench: all python
	@cmake --build build --target limits calls >/dev/null
	$(PYTHON) bench/training.py $(BENCH_FLAGS)
	$(PYTHON) bench/step.py
	$(PYTHON) bench/arrays.py
	$(PYTHON) bench/gemm.py

bench-gpu: cuda python
	$(PYTHON) bench/training.py --device cuda $(BENCH_FLAGS)
	$(PYTHON) bench/step.py --device cuda

clean:
	rm -rf build
