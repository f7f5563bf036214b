# Every target makes what it needs in .venv. Set PYTHON or CXX to choose an interpreter or a compiler.
#
#   make demo [FILE=path]   a kernel moves the file, or random data, and checks what arrived
#   make test               the quick tests and the conformance suite
#   make lint               ruff, mypy and import-linter
#   make docs               the manual and the API reference, in build/docs
#   make test-all           those two, the slow, large and team suites, the sanitizers, and both labs in full
#   make sanitize           the suite on native code built with ThreadSanitizer, then with AddressSanitizer
#   make lab-double         the whole suite on both mlx5 drivers and on proxy, over a test double of a ConnectX
#   make lab-guest          the proxy driver on Soft-RoCE in a QEMU guest, against pyverbs and perftest
#   make tools              only installs what test-all needs
#   make clean              removes .venv and the built extensions

NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
PYTHON ?= $(or $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
                           $$p $(NEW_ENOUGH) && echo $$p && break; done),python3)
ifeq ($(origin CXX),default)
CXX := $(or $(shell command -v c++ || command -v g++ || command -v clang++),c++)
endif

# The extra that suits the GPU's driver, or nothing. `make demo EXTRA=` leaves CUDA out.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
EXTRA := $(if $(filter-out 9 10 11,$(CUDA_MAJOR)),$(if $(filter 12,$(CUDA_MAJOR)),cuda12,cuda))

# Kernels of different processes take turns on a GPU, so workers would only hold each other up. On the CPU there is
# one more than there are cores, since many tests sit out a deadline.
WORKERS := $(if $(EXTRA),-n 0,-n $(shell expr $$(nproc) + 1) --maxprocesses 8)
# Tests start hundreds of interpreters, each of which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
FILE :=
export FILE

VENV := .venv
RUN := $(VENV)/bin/python -m
INSTALL := $(RUN) pip install --quiet --disable-pip-version-check
PACKAGE := $(VENV)/.package$(EXTRA:%=-%)
# Folders are listed too: their times change when a source is removed.
NATIVE := $(shell find gpunetio_core backends benchmarks \( -name tests -o -name libfabric \) -prune -o \
                       \( -path '*/csrc*' -o -name '*.h' \) -print)

.PHONY: demo test lint docs test-slow test-all sanitize lab-double lab-guest tools clean
.NOTPARALLEL:

demo: $(PACKAGE)
	@$(VENV)/bin/gpunetio demo $${FILE:+-- "$$FILE"}

test: $(PACKAGE) $(VENV)/.group-test $(VENV)/.extra-headers
	$(RUN) pytest $(WORKERS) --dist loadfile -m "not slow"
	$(RUN) gpunetio_conformance $(WORKERS) -m "not large"
	$(RUN) gpunetio_conformance --family dma $(WORKERS) -m "not large"

lint: $(PACKAGE) $(VENV)/.group-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	PYTHONPATH=backends/libfabric/src:integrations/deep_ep/src $(VENV)/bin/lint-imports  # distributions of their own

docs: $(PACKAGE) $(VENV)/.group-docs
	$(RUN) sphinx --fail-on-warning --fresh-env --quiet --conf-dir docs . build/docs
	@echo "Open build/docs/docs/index.html"

test-slow: tools
	$(RUN) pytest $(WORKERS) --dist loadfile --no-loadscope-reorder -m slow
	$(RUN) gpunetio_conformance --family team $(WORKERS)
	$(RUN) gpunetio_conformance -m large
	$(RUN) gpunetio_conformance --family dma -m large

# Without it, drivers other than soft run a part of the suite that covers each guarantee, and thorough tests are skipped.
test-all sanitize lab-double lab-guest: export WHOLE_SUITE := 1

test-all: tools $(VENV)/.witnesses lint test test-slow

# NVIDIA's own code, which thorough tests run or read. They need nothing that these wheels depend on.
$(VENV)/.witnesses: $(VENV)/.pip
	$(INSTALL) --no-deps nixl-cu13==1.5.2 nvidia-nvshmem-cu13==3.9.1 pyelftools
	@touch $@

# DeepSeek's reference dispatch and combine. It stays off the path, since its module has the name of ours.
$(VENV)/deepseek: | $(VENV)/.pip
	$(INSTALL) --no-deps --no-compile --only-binary :all: --python-version 3.12 --target $@ sgl-deep-ep==0.1.2

sanitize: $(PACKAGE) $(VENV)/.group-test
	$(RUN) pytest gpunetio_core/tests/test_sanitizers.py

lab-double: $(PACKAGE) $(VENV)/.group-test
	$(RUN) pytest backends/verbs_open/tests/test_double*.py backends/verbs_open/tests/test_mlx5_driver*.py
	$(RUN) pytest backends/eth/tests -k mlx5

lab-guest: $(PACKAGE) $(VENV)/.group-test
	$(RUN) pytest backends/verbs_open/tests/test_guest*.py

# A cuda extra brings its own NVRTC, of the driver's version.
tools: $(PACKAGE) $(addprefix $(VENV)/.group-,test lint $(if $(EXTRA),,nvrtc builds))
tools: $(VENV)/deepseek
tools: $(addprefix $(VENV)/.extra-,plot $(if $(filter cuda12,$(EXTRA)),,baseline))

clean:
	rm -rf $(VENV) dist build
	find gpunetio_core backends benchmarks -name '_*.abi3.so' -delete

stop = { echo "$(1)" >&2; exit 1; }

$(VENV)/.pip:
	@$(PYTHON) $(NEW_ENOUGH) || $(call stop,gpunetio needs Python 3.11 or later: '$(PYTHON)' is older or \
	missing. Install a newer one and name it: make PYTHON=python3.12)
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || $(call stop,'$(PYTHON)' cannot make a virtual \
	environment. Install its venv module: apt install python3-venv)
	@echo "Making $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) 'pip>=25.1'  # the first that installs dependency groups
	@touch $@

$(PACKAGE): $(VENV)/.pip pyproject.toml gpunetio_core/hatch_build.py $(NATIVE)
	@echo '#include <optional>' | $(CXX) -std=c++17 -x c++ -fsyntax-only - 2>/dev/null || $(call stop,gpunetio needs \
	a C++17 compiler: '$(CXX)' is missing or too old. Install one (apt install g++) or set CXX.)
	@test -f "$$($(VENV)/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || \
	$(call stop,Python's C headers are missing. Install them: apt install python3-dev)
	@echo "Building gpunetio$(EXTRA:%= with the extra '%') and installing what it needs"
	@CXX="$(CXX)" $(INSTALL) --editable '.$(EXTRA:%=[%])'
	@touch $@

$(VENV)/.group-%: $(VENV)/.pip pyproject.toml
	$(INSTALL) --group $*
	@touch $@

# Read from pyproject.toml, since installing '.[plot]' would compile the extensions again.
$(VENV)/.extra-%: $(VENV)/.pip pyproject.toml
	$(INSTALL) $$($(VENV)/bin/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"])')
	@touch $@
