# Each target first installs what it needs into .venv. CONTRIBUTING.md lists them.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
OWN_PATH := $(PATH)
export PATH := $(VENV)/bin:$(PATH)

PIP := $(VENV)/bin/python -m pip --quiet --disable-pip-version-check
CXX_FILES = $(shell find benchmarks bindings examples include src tests -regex '.*\.\(cpp\|h\|cu\|cuh\)')
CMAKE_FLAGS ?=
CLANG ?= clang++-19
FUZZ ?= -seed=1 -runs=10000
# The package that test-python and lint use: `install` is the editable one, or `install-wheel`.
PACKAGE ?= install
PACKAGED_FILES = CMakeLists.txt pyproject.toml $(shell find bindings cmake include python src \
  -type f -not -name '*.py[ci]')

.PHONY: demo test test-cpp test-python test-install sanitize threads fuzz lint format bench chart
.PHONY: test-recipes checkpoint-matrix portable test-clang test-aarch64 test-no-avx run-clang run-aarch64
.PHONY: test-oldest test-quick gpu-check tools library install install-wheel wheel googletest clang cross-tools

demo: install
	$(VENV)/bin/python examples/demo.py $(if $(TEXT),"$(TEXT)")

test: test-cpp test-install test-python

test-cpp sanitize run-clang run-aarch64: $(VENV)/.group-build googletest
	cmake --preset $(PRESET) $(CMAKE_FLAGS) -DSTEPWELL_BUILD_TESTS=ON --log-level=WARNING
	cmake --build build/$(PRESET)
	OMP_WAIT_POLICY=passive ctest --test-dir build/$(PRESET) --output-on-failure -j $$(nproc)
test-cpp: PRESET := release
sanitize: PRESET := sanitize
# LLVM's OpenMP leaks when it resizes a team that it has kept.
sanitize: export KMP_HOT_TEAMS_MAX_LEVEL := 0
run-clang: PRESET := clang
run-clang sanitize fuzz: override CMAKE_FLAGS += -DCMAKE_CXX_COMPILER=$(CLANG)
run-clang sanitize fuzz: clang
run-aarch64: PRESET := aarch64
run-aarch64: cross-tools

# Each of these runs the C++ tests elsewhere, and compares a digest of results with the native one.
portable: test-clang test-aarch64 test-no-avx
SAME_BITS = bash -o pipefail -c '$(1) | cmp - <(build/release/tests/cpp/digest)'

test-clang: run-clang test-cpp
	$(call SAME_BITS,build/clang/tests/cpp/digest)

test-aarch64: run-aarch64 test-cpp
	$(call SAME_BITS,qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/tests/cpp/digest)

test-no-avx: test-cpp cross-tools
	qemu-x86_64 -cpu Nehalem build/release/tests/cpp/stepwell_tests --gtest_brief=1
	$(call SAME_BITS,qemu-x86_64 -cpu Nehalem build/release/tests/cpp/digest)

threads: $(VENV)/.group-build googletest
	cmake --preset threads $(CMAKE_FLAGS) -DSTEPWELL_BUILD_TESTS=ON --log-level=WARNING
	cmake --build build/threads --target stepwell_thread_tests
	setarch -R build/threads/tests/cpp/stepwell_thread_tests

fuzz: $(VENV)/.group-build
	cmake --preset sanitize $(CMAKE_FLAGS) --log-level=WARNING
	cmake --build build/sanitize --target fuzz_checkpoint fuzz_export fuzz_model fuzz_paddle
	cd build/sanitize && for reader in checkpoint export model paddle; do mkdir -p $$reader && \
	  OMP_NUM_THREADS=1 tests/fuzz/fuzz_$$reader -malloc_limit_mb=64 -verbosity=0 -print_funcs=0 \
	    -print_final_stats=1 $(FUZZ) $$reader || exit; done

test-install: library
	cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DCMAKE_PREFIX_PATH="$(CURDIR)/build/prefix"
	cmake --build build/example
	build/example/spirals
	rm -rf build/example/run && seq 5000 | awk '{print $$1 % 97, $$1 % 11, $$1 % 11, $$1}' > build/example/ratings
	build/example/click_model build/example/ratings build/example/run | grep -E 'exports: (1|0[.]9)'
	echo -1 | build/example/serve tests/python/pinned/export/float16 | grep -x -- '-1 0.5 -2 0.25'

test-python: $(PACKAGE) wheel test-cpp $(VENV)/.group-test
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -n 2 --dist loadfile

# Tests elsewhere that start ranks or another Python skip themselves under STEPWELL_QUICK_TESTS.
SLOW_TESTS = distributed trainers optim/test_checkpoint_matrix.py optim/test_compact_convergence.py \
  test_benchmark.py test_click_model.py test_examples.py test_packaging.py
test-quick: $(PACKAGE) test-cpp $(VENV)/.group-test
	STEPWELL_QUICK_TESTS=1 OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -q -rfE tests/python \
	  $(addprefix --ignore=tests/python/,$(SLOW_TESTS))

test-recipes: $(PACKAGE) $(VENV)/.group-test $(VENV)/.group-recipes
	HF_HUB_OFFLINE=1 $(VENV)/bin/python -m pytest $(addprefix tests/python/trainers/test_,deepspeed.py recipes.py)

# The oldest PyTorch that pyproject.toml allows, in an environment of its own.
OLDEST_TORCH = $(shell sed -n 's/^torch = \["torch>=\([0-9.]*\).*/torch==\1/p' pyproject.toml)
OLDEST := $(CURDIR)/build/oldest
test-oldest: wheel test-cpp
	$(PYTHON) -m venv $(OLDEST)
	$(PIP) --python $(OLDEST) install --group test '$(OLDEST_TORCH)'
	$(PIP) --python $(OLDEST) install --no-deps --force-reinstall dist/stepwell-*.whl
	OMP_WAIT_POLICY=passive $(OLDEST)/bin/python -m pytest -n 2 --dist loadfile

checkpoint-matrix: $(PACKAGE) $(VENV)/.group-test
	OMP_NUM_THREADS=1 $(VENV)/bin/python tests/python/checkpoint_matrix.py

lint: $(PACKAGE) test-cpp test-install $(VENV)/.group-lint
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	PYTHONPATH=python lint-imports --no-cache
	cp $(VENV)/lib/*/site-packages/stepwell/_native.pyi python/stepwell/
	mypy python examples benchmarks
	cmake --preset release -B build/bindings --log-level=WARNING -DSTEPWELL_BUILD_PYTHON=ON \
	  -DSTEPWELL_USE_INSTALLED=ON -Dstepwell_ROOT="$(CURDIR)/build/prefix"
	$(VENV)/bin/python .ci/tidy.py build/release build/bindings build/example

format: $(VENV)/.group-lint
	clang-format -i $(CXX_FILES)
	ruff check --fix-only .
	ruff format .

bench: install $(VENV)/.group-peers
	$(VENV)/bin/python -m benchmarks

chart: $(VENV)/.group-peers
	$(VENV)/bin/python -m benchmarks.chart docs/benchmarks.md docs/speed.png

gpu-check:
	PATH="$(OWN_PATH)" PYTHON=$(PYTHON) .ci/gpu-check

library: $(VENV)/.group-build
	cmake --preset release $(CMAKE_FLAGS) --log-level=WARNING
	cmake --build build/release --target stepwell
	cmake --install build/release --prefix build/prefix >/dev/null

install: library $(VENV)/.group-demo
	$(PIP) install --no-build-isolation --no-deps --editable . -C build-dir=build/python \
	  -C cmake.define.STEPWELL_USE_INSTALLED=ON -C cmake.define.stepwell_ROOT="$(CURDIR)/build/prefix" \
	  -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON $(addprefix -C cmake.args=,$(CMAKE_FLAGS))

install-wheel: wheel $(VENV)/.group-demo
	$(PIP) install --no-deps --force-reinstall dist/stepwell-*.whl

wheel: build/user/done $(VENV)/.group-wheel
	rm -f dist/stepwell-*.whl
	.ci/manylinux build/user/stepwell-*.whl dist

build/user/done: $(PACKAGED_FILES)
	PATH="$(OWN_PATH)" PYTHON=$(PYTHON) .ci/user-install

tools: $(VENV)/.group-build googletest clang

# These tools come from the system's packages, as their makers publish none on PyPI.
APT_INSTALL = sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
  $$sudo apt-get update -qq && $$sudo apt-get install -y -qq

googletest:
	@echo '#include <gmock/gmock.h>' | $(CXX) -E -x c++ - >/dev/null 2>&1 || { \
	  echo 'Installing GoogleTest with apt. Elsewhere, install gtest-devel and gmock-devel.'; \
	  $(APT_INSTALL) libgtest-dev libgmock-dev; }

clang:
	@command -v $(CLANG) >/dev/null || { $(APT_INSTALL) clang-19 libclang-rt-19-dev libomp-19-dev; }

cross-tools:
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || { \
	  $(APT_INSTALL) g++-aarch64-linux-gnu qemu-user; }

$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	touch $@

$(VENV)/.group-%: pyproject.toml $(VENV)/.ready
	@echo 'Installing the "$*" dependencies. Those with PyTorch take a few minutes the first time.'
	$(PIP) install --group $*
	touch $@
