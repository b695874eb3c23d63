# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export ORT_DISABLE_TELEMETRY ?= 1
export CXX

BUILD := build/dev
WERROR ?= ON
# Folders are listed too, since removing a file changes only its folder's time.
SOURCES := $(shell find CMakeLists.txt cmake ops runtime python/bindings ! -path '*__pycache__*')
CXX_FILES := $(filter %.cpp %.h %.cu %.cuh,$(SOURCES)) $(wildcard examples/*/*.cpp tests/*/*.cpp tests/*/*.h benchmarks/*.cpp)
# One job per core: more only compete for memory.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
CONFIGURE_TESTS := cmake -S . -G Ninja --log-level=WARNING -Wno-deprecated -DJITNEY_BUILD_TESTS=ON \
	-DGOOGLETEST_SOURCE=$(CURDIR)/build/googletest/usr/src/googletest

.PHONY: build demo test test-cxx test-full gpu emulate sanitize fuzz soak accuracy bench lint format clean

build: $(BUILD)/installed

.venv/ready: pyproject.toml
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet 'pip>=25.1'
	.venv/bin/python -m pip install --quiet --group dev
	.venv/bin/python -m pip install --quiet --no-deps silero-vad  # Only its model's file is used.
	touch $@

$(BUILD)/installed: .venv/ready $(SOURCES) $(shell find python -type d ! -name __pycache__)
	.venv/bin/python -m pip install --no-build-isolation --editable '.[cpu]' \
		-C build-dir=$(BUILD) -C cmake.define.JITNEY_WERROR=$(WERROR)
	touch $@

build/googletest:
	.ci/fetch-googletest $@

build/onnxruntime:
	.ci/fetch-onnxruntime $@

demo: build
	python examples/digit_reader/demo.py --out build/demo

test: build test-cxx
	pytest

# The plain CMake build, with no Python bindings.
test-cxx: .venv/ready build/googletest build/onnxruntime
	$(CONFIGURE_TESTS) -B build/cxx -DJITNEY_WERROR=$(WERROR) \
		-DJITNEY_ONNXRUNTIME_ROOT=$(CURDIR)/build/onnxruntime
	cmake --build build/cxx
	ctest --test-dir build/cxx --output-on-failure --parallel 2

test-full: test emulate accuracy
	pytest -m full

# Needs a CUDA build of torch in .venv, and nvcc.
gpu: build
	pytest -m gpu
	python benchmarks/gpu.py

# Processors that this machine is not, so NumPy must not be tied to this one's kernels.
emulate: build build/googletest
	$(CONFIGURE_TESTS) -B build/static -DJITNEY_KERNELS_ONLY=ON -DJITNEY_WERROR=$(WERROR) \
		-DCMAKE_EXE_LINKER_FLAGS=-static
	cmake --build build/static
	.ci/emulate-avx512 build/static/tests/kernel_tests
	$(CONFIGURE_TESTS) -B build/aarch64 -DJITNEY_KERNELS_ONLY=ON -DJITNEY_WERROR=$(WERROR) \
		-DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON
	cmake --build build/aarch64 --target kernel_tests
	qemu-aarch64 build/aarch64/tests/kernel_tests --gtest_brief=1
	qemu-x86_64 -cpu Haswell -U OPENBLAS_CORETYPE .venv/bin/python tests/ops/on_older_cpu.py avx2
	qemu-x86_64 -cpu Nehalem -U OPENBLAS_CORETYPE .venv/bin/python tests/ops/on_older_cpu.py generic

# What needs no torch: the kernels under AddressSanitizer and UBSan, and the scheduler under
# ThreadSanitizer too. The checks that are off would guard every capture of every inlined lambda,
# and make the build many times slower.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
	-fno-sanitize=null,alignment,object-size,vptr,pointer-overflow -fno-sanitize-address-use-after-scope
# ThreadSanitizer cannot start under the widest address randomisation of recent kernels.
NO_ASLR = $(shell setarch -R true 2>/dev/null && echo setarch -R)
sanitize: .venv/ready build/googletest
	$(CONFIGURE_TESTS) -B build/sanitize -DJITNEY_KERNELS_ONLY=ON -DCMAKE_CXX_FLAGS='$(SANITIZERS)'
	cmake --build build/sanitize
	ctest --test-dir build/sanitize --output-on-failure --parallel 2
	$(CONFIGURE_TESTS) -B build/threads -DJITNEY_KERNELS_ONLY=ON -DCMAKE_CXX_FLAGS=-fsanitize=thread
	cmake --build build/threads --target scheduler_tests
	$(NO_ASLR) build/threads/tests/scheduler_tests

fuzz: .venv/ready
	.ci/fuzz build/fuzz $(or $(SECONDS),300)

soak: build
	python benchmarks/soak.py $(ARGS)

accuracy: build
	python benchmarks/accuracy.py

bench: build
	python benchmarks/run.py $(ARGS)

lint: build
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	.ci/compile-cuda
	.ci/tidy $(BUILD)

format: .venv/ready
	ruff check --fix --exit-zero --quiet
	ruff format
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build .venv
