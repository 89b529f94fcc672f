# make demo      install what the build needs into .venv, build, and run a fused MLP layer
# make build     leave the Python package in build/stage, and the examples and C++ tests in build/stage/bin
# make test      run every test that this machine can run; PYTEST_ARGS=--long adds the slow ones
# make gpu-test  run the GPU tests, then the benchmark suites named in SUITES, with no network;
#                PYTEST_ARGS=--architectures=all has a Hopper emulate the other GPUs over the whole table of cases
# make lint      check formatting, clang-tidy, ruff and mypy; `make format` rewrites the files instead
# make sanitize  run the C++ tests and random problems under SANITIZERS: address,undefined or thread
# make fuzz      fuzz each parser for SECONDS with libFuzzer, which needs CLANG 16 or later

BUILD ?= build
PYTHON ?= python3
JOBS ?= $(shell nproc)
SUITES ?=
PYTEST_ARGS ?=
CMAKE_ARGS ?=
SANITIZERS ?= address,undefined
SECONDS ?= 60
CLANG ?= clang++

BIN := $(CURDIR)/.venv/bin
STAGE := $(BUILD)/stage
RUN_PYTHON = "$(if $(wildcard .venv/bin/python),$(BIN)/python,$(PYTHON))"
CPP_FILES = $(shell find include src python examples tests benchmarks -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cuh' \
  -o -name '*.cu')

# A driver runs only kernels from an NVRTC of its own major version or an older one.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
NVRTC := $(if $(filter 12,$(DRIVER_CUDA)),nvidia-cuda-nvrtc-cu12,'nvidia-cuda-nvrtc==13.*')

build_packages := 'cmake>=3.24' ninja 'cmeel-eigen==3.4.*' 'cmeel-fmt==12.*' 'nanobind==3.*' typing_extensions 'apache-tvm-ffi==0.1.*' \
  $(if $(filter x86_64,$(shell uname -m)),onednn-cpu-gomp) $(if $(DRIVER_CUDA),$(NVRTC))
test_packages := numpy ml_dtypes safetensors pytest pytest-xdist pytest-timeout hypothesis matplotlib build \
  'torch==2.11.*' 'transformers==5.*' accelerate compressed-tensors peft jax
# They write checkpoints for the tests, and lie apart because peft and transformers would import them.
writers_packages := 'bitsandbytes==0.51.*' 'nvidia-modelopt==0.49.*' 'antlr4-python3-runtime==4.9.*' nvidia-ml-py omegaconf \
  'pulp<4' scipy
lint_packages := clang-format==21.1.8 clang-tidy==22.1.8 ruff==0.17.8 mypy==2.5.0 numpy ml_dtypes safetensors \
  'torch==2.11.*' jax

# The NVRTC of PyTorch's builds for CUDA 12. The tests compile with each, beside the default one.
OLDER_NVRTC := $(foreach version,12.6 12.8,.venv/nvrtc/$(version)/nvidia/cuda_nvrtc/lib/libnvrtc.so.12)

# Packages are installed without bytecode, so Python has to keep what it compiles, or each import of PyTorch is slow.
unexport PYTHONDONTWRITEBYTECODE

# The stamp of a set of packages is named after the list, so that a change to the list installs it again.
installed = .venv/installed-$(1)-$(firstword $(shell echo $($(1)_packages) | cksum))
WRITERS_FOLDER := $(subst installed-,,$(call installed,writers))

# Where pip put oneDNN and NVRTC, for C++ programs. The Python package finds them by itself.
WHEEL_LIBRARIES = GEMMSMITH_LIBRARY_PATH="$${GEMMSMITH_LIBRARY_PATH:+$$GEMMSMITH_LIBRARY_PATH:}$$($(RUN_PYTHON) \
  python/gemmsmith/_libraries.py)"
STAGED = PATH="$(BIN):$$PATH" PYTHONPATH="$$(cd $(STAGE) && pwd)$${PYTHONPATH:+:$$PYTHONPATH}"

define run_cpp_tests
	@if [ -x $(STAGE)/bin/gemmsmith_tests ]; then $(WHEEL_LIBRARIES) $(STAGE)/bin/gemmsmith_tests --gtest_brief=1; \
	else echo "SKIPPED: the C++ tests, because GoogleTest is not installed (Debian and Ubuntu: libgtest-dev)"; fi
endef

.PHONY: demo configure packages build test gpu-test sanitize fuzz lint format clean
.NOTPARALLEL:

demo: $(call installed,build) $(BUILD)/cmake/build.ninja
	"$(BIN)/cmake" --build $(BUILD)/cmake --parallel $(JOBS) --target fused_mlp
	@$(WHEEL_LIBRARIES) $(BUILD)/cmake/examples/fused_mlp

.venv/bin/python:
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed-%: | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-compile \
	  $($(firstword $(subst -, ,$*))_packages)
	@touch $@

$(WRITERS_FOLDER): | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps --target $@ $(writers_packages)

.venv/nvrtc/%/nvidia/cuda_nvrtc/lib/libnvrtc.so.12: | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --target .venv/nvrtc/$* 'nvidia-cuda-nvrtc-cu12==$*.*'

# What `test` and `lint` would install, so that it can be fetched during a build.
packages: $(call installed,test) $(call installed,lint) $(OLDER_NVRTC) $(WRITERS_FOLDER)

$(BUILD)/cmake/build.ninja: | $(call installed,build)
	$(MAKE) --no-print-directory configure

# Builds reconfigure by themselves. Run this after changing CMAKE_ARGS or installing GoogleTest.
configure: $(call installed,build)
	"$(BIN)/cmake" -S . -B $(BUILD)/cmake -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" \
	  -DPython_EXECUTABLE="$(BIN)/python" -DGEMMSMITH_PYTHON=ON -DGEMMSMITH_TESTS=ON \
	  $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache) $(CMAKE_ARGS)

build: $(call installed,build) $(BUILD)/cmake/build.ninja
	"$(BIN)/cmake" --build $(BUILD)/cmake --parallel $(JOBS)
	@rm -rf $(STAGE)
	@for component in python stage; do \
	  "$(BIN)/cmake" --install $(BUILD)/cmake --prefix "$$(cd $(BUILD) && pwd)/stage" --component $$component --strip \
	    >/dev/null || exit; \
	done

test: build $(call installed,test) $(OLDER_NVRTC) $(WRITERS_FOLDER)
	$(run_cpp_tests)
	OLDER_NVRTC="$(OLDER_NVRTC)" WRITERS="$(WRITERS_FOLDER) $$WRITERS" $(STAGED) $(RUN_PYTHON) -m pytest -n $(JOBS) $(PYTEST_ARGS)

# A stage that was built on another machine comes without its build tree, and is used as it is.
gpu-test: $(if $(wildcard $(BUILD)/cmake/build.ninja),build)
	@test -d $(STAGE)/gemmsmith || { echo "$(STAGE) is missing: run 'make build' first."; exit 1; }
	@$(STAGED) $(RUN_PYTHON) -m gemmsmith doctor
	@$(STAGED) $(RUN_PYTHON) -c "import gemmsmith._native as native; \
	  raise SystemExit('No usable GPU was found.' if native.default_gpu() is None else 0)"
	$(run_cpp_tests)
	OMP_NUM_THREADS=1 $(STAGED) $(RUN_PYTHON) -m pytest -m gpu --dist worksteal -n $$(($(JOBS) < 12 ? $(JOBS) : 12)) $(PYTEST_ARGS)
	$(if $(SUITES),$(STAGED) $(RUN_PYTHON) benchmarks/compare.py $(SUITES))

comma := ,
SANITIZED = $(BUILD)/$(firstword $(subst $(comma), ,$(SANITIZERS)))
CHECKED_FLAGS = -O1 -g1 -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
# Python is not built with the sanitizer, so its library is preloaded, and the C++ one with it for exceptions' sake.
PRELOADED = $(foreach name,lib$(if $(filter thread,$(SANITIZERS)),tsan,asan).so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))

sanitize: $(call installed,test)
	CXXFLAGS="$(CHECKED_FLAGS) -fsanitize=$(SANITIZERS)" $(MAKE) build BUILD=$(SANITIZED) CMAKE_ARGS=-DCMAKE_BUILD_TYPE=None
	@# ThreadSanitizer supports no new thread in the child of a fork.
	$(SANITIZED)/stage/bin/gemmsmith_tests --gtest_brief=1 $(if $(filter thread,$(SANITIZERS)),--gtest_filter='-*Fork*')
	@# NumPy's BLAS, which the reference uses, hands work to its threads in a way that ThreadSanitizer cannot see.
	LD_PRELOAD="$(PRELOADED)" ASAN_OPTIONS=detect_leaks=0 OPENBLAS_NUM_THREADS=1 PYTHONPATH="$(SANITIZED)/stage:tests/python" \
	  $(RUN_PYTHON) -m support.combinations threads 500

fuzz: $(call installed,build)
	CXX=$(CLANG) CXXFLAGS="$(CHECKED_FLAGS) -fsanitize=fuzzer-no-link,address,undefined" $(MAKE) $(BUILD)/fuzz/cmake/build.ninja \
	  BUILD=$(BUILD)/fuzz CMAKE_ARGS=-DCMAKE_BUILD_TYPE=None
	"$(BIN)/cmake" --build $(BUILD)/fuzz/cmake --parallel $(JOBS) --target fuzz_parsers
	printf "%s\n" epilogue config problem record kernel | xargs -P $(JOBS) -I{} sh -c 'mkdir -p $(BUILD)/fuzz/{} && GEMMSMITH_FUZZ={} \
	  $(BUILD)/fuzz/cmake/fuzz_parsers -max_total_time=$(SECONDS) -timeout=5 -malloc_limit_mb=128 -verbosity=0 \
	  -print_final_stats=1 -artifact_prefix=$(BUILD)/fuzz/{}- $(BUILD)/fuzz/{} tests/formats/{}'

lint: $(call installed,lint) build
	cp $(STAGE)/gemmsmith/_native.pyi python/gemmsmith/
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run --Werror $(CPP_FILES)
	sed -n '/site-packages/!s/^ *"file": \(".*"\),*$$/\1/p' $(BUILD)/cmake/compile_commands.json \
	  | xargs -P $(JOBS) -n 1 "$(BIN)/clang-tidy" --quiet --config-file .clang-tidy -p $(BUILD)/cmake
	"$(BIN)/clang-tidy" --quiet python/gemmsmith/jax/handlers.cpp -- -std=c++17 -Iinclude \
	  -isystem "$$("$(BIN)/python" -c 'import jax; print(jax.ffi.include_dir())')"
	@# This check sees nothing in a file that a folder's unit includes.
	@find $(BUILD)/cmake -name 'unity_*.cxx' -exec sed -n 's/^#include //p' {} + \
	  | xargs -r grep -lZE '^ *using [[:alnum:]_:]+;' \
	  | xargs -0 -r -P $(JOBS) -n 1 "$(BIN)/clang-tidy" --quiet '--checks=-*,misc-unused-using-decls' -p $(BUILD)/cmake

format: $(call installed,lint)
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(CPP_FILES)

clean:
	rm -rf $(BUILD)/cmake $(STAGE)
