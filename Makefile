# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export ORT_DISABLE_TELEMETRY ?= 1
export CXX

BUILD := build/dev
WERROR ?= ON
# Folders are listed too, since removing a file changes only its folder's time.
SOURCES := $(shell find CMakeLists.txt cmake ops runtime python/bindings ! -path '*__pycache__*')
CXX_FILES := $(filter %.cpp %.h %.cu %.cuh,$(SOURCES)) $(wildcard examples/*/*.c examples/*/*.cpp \
	tests/*/*.c tests/*/*.cpp tests/*/*.h benchmarks/*.cpp benchmarks/programs/* python/engine/*.cpp)
# One job per core: more only compete for memory.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -Wno-deprecated -DJITNEY_WERROR=$(WERROR) \
	-DJITNEY_BUILD_TESTS=ON -DGOOGLETEST_SOURCE=$(CURDIR)/build/googletest/usr/src/googletest
CTEST := ctest --output-on-failure --no-tests=error --parallel $(CMAKE_BUILD_PARALLEL_LEVEL) --test-dir
# Test processes share the cores, so an idle OpenMP thread must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive pytest --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: build engine wheel engine-wheel plain demo test test-cxx test-python test-full gpu emulate sanitize \
	sanitize-server fuzz soak accuracy bench lint format clean

build: $(BUILD)/installed

.venv/ready: pyproject.toml
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet 'pip>=25.1'
	.venv/bin/python -m pip install --quiet --no-compile --group dev
	.venv/bin/python -m pip install --quiet --no-deps silero-vad  # Only its model's file is used.
	touch $@

$(BUILD)/installed: .venv/ready $(SOURCES) $(shell find python -type d ! -name __pycache__)
	.venv/bin/python -m pip install --no-compile --no-build-isolation --editable '.[cpu]' \
		-C build-dir=$(BUILD) -C cmake.define.JITNEY_WERROR=$(WERROR)
	touch $@

# jitney_engine is a distribution of its own. Its objects come from ccache.
engine: build/engine/installed

build/engine/installed: $(BUILD)/installed $(shell find python/engine -type f ! -name '*.pyc')
	.venv/bin/python -m pip install --no-compile --no-build-isolation --no-deps ./python/engine \
		-C build-dir=$(CURDIR)/build/engine -C cmake.define.JITNEY_WERROR=$(WERROR)
	touch $@

# For this Python and torch, and for a glibc at least as new as this machine's.
wheel: .venv/ready
	.venv/bin/python -m pip wheel --no-deps --no-build-isolation --wheel-dir $(or $(DIST),dist) . \
		-C build-dir=build/wheel

engine-wheel: .venv/ready
	.venv/bin/python -m pip wheel --no-deps --no-build-isolation --wheel-dir $(or $(DIST),dist) \
		./python/engine -C build-dir=$(CURDIR)/build/engine

build/googletest:
	.ci/fetch-googletest $@

build/onnxruntime:
	.ci/fetch-onnxruntime $@

# The CMake build without Python. `pytest -m full` installs it and builds the examples on it.
plain: .venv/ready build/onnxruntime
	$(CONFIGURE) -B build/plain -DJITNEY_BUILD_TESTS=OFF \
		-DJITNEY_ONNXRUNTIME_ROOT=$(CURDIR)/build/onnxruntime
	cmake --build build/plain

demo: build
	python examples/digit_reader/demo.py --out build/demo

test: test-cxx test-python

# The editable install's build folder already holds the libraries.
test-cxx: build build/googletest
	$(CONFIGURE) -B $(BUILD)
	cmake --build $(BUILD) --target tests
	$(CTEST) $(BUILD)

test-python: build engine
	$(PYTEST) $(ARGS)

test-full: test plain sanitize sanitize-server emulate accuracy
	$(PYTEST) -m full

# Needs a CUDA build of torch in .venv, and nvcc.
gpu: build
	pytest -m gpu
	python benchmarks/gpu.py

# Runs on emulated processors. OPENBLAS_CORETYPE is unset, or NumPy could use kernels that they lack.
emulate: build build/googletest
	$(CONFIGURE) -B build/static -DJITNEY_ENGINE_ONLY=ON -DCMAKE_EXE_LINKER_FLAGS=-static
	cmake --build build/static --target kernel_tests
	.ci/emulate-avx512 build/static/tests/kernel_tests
	$(CONFIGURE) -B build/aarch64 -DJITNEY_ENGINE_ONLY=ON \
		-DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON
	cmake --build build/aarch64 --target kernel_tests
	qemu-aarch64 build/aarch64/tests/kernel_tests --gtest_brief=1
	qemu-x86_64 -cpu Haswell -U OPENBLAS_CORETYPE .venv/bin/python tests/ops/on_older_cpu.py avx2
	qemu-x86_64 -cpu Nehalem -U OPENBLAS_CORETYPE .venv/bin/python tests/ops/on_older_cpu.py generic

# The checks that are off would guard every capture of every inlined lambda in the kernels, and make
# their build many times slower.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
KERNEL_SANITIZERS := $(SANITIZERS) -fno-sanitize=null,alignment,object-size,vptr,pointer-overflow \
	-fno-sanitize-address-use-after-scope -Wno-error
ISAS ?= generic;avx2;avx512;avx512_vnni
PARTS ?= engine_plan;engine_program;engine_file;engine_standalone
# ThreadSanitizer cannot start under the widest address randomisation of recent kernels.
NO_ASLR = $(shell setarch -R true 2>/dev/null && echo setarch -R)
sanitize: build build/googletest
	$(CONFIGURE) -B build/sanitize -DJITNEY_ENGINE_ONLY=ON \
		-DJITNEY_SANITIZE='$(ISAS);$(PARTS);scheduler' \
		-DJITNEY_SANITIZER_FLAGS='$(KERNEL_SANITIZERS)'
	cmake --build build/sanitize --target tests
	$(CTEST) build/sanitize
	$(CONFIGURE) -B build/threads -DJITNEY_ENGINE_ONLY=ON -DJITNEY_SANITIZE=scheduler \
		-DJITNEY_SANITIZER_FLAGS=-fsanitize=thread
	cmake --build build/threads --target scheduler_tests
	$(NO_ASLR) build/threads/tests/scheduler_tests

# The unity source `model` holds the JSON parser. vptr needs type information that torch hides.
sanitize-server: build
	$(CONFIGURE) -B build/server -DJITNEY_BUILD_TESTS=OFF -DJITNEY_SANITIZE='serving;runners;transports;model' \
		-DJITNEY_SANITIZER_FLAGS='$(SANITIZERS) -fno-sanitize=vptr -Wno-error'
	cmake --build build/server
	.ci/sanitize-server build/server $(or $(ARGS),tests/serving)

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
	lint-imports
	.ci/check-includes
	clang-format --dry-run --Werror $(CXX_FILES)
	.ci/compile-cuda
	.ci/tidy $(BUILD)

format: .venv/ready
	ruff check --fix --exit-zero --quiet
	ruff format
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build .venv
