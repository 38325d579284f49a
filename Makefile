# `make run` and `make test` set everything up. For a GPU, add BACKEND=cuda, rocm or vulkan.
PYTHON ?= python3
# Without BACKEND, keep the build that is installed. A Mac starts with Metal.
BUILT := $(patsubst .venv/.llama-%,%,$(wildcard .venv/.llama-*))
# The stamp of a build without RPC. Its "cpu" is passed over, because on a Mac that meant Metal.
BUILT_WITHOUT_RPC := $(filter-out cpu,$(patsubst .venv/.backend-%,%,$(wildcard .venv/.backend-*)))
BACKEND ?= $(or $(BUILT),$(BUILT_WITHOUT_RPC),$(if $(filter Darwin,$(shell uname)),metal,cpu))

BACKEND_cpu := GGML_CPU=ON
BACKEND_cuda := GGML_CUDA=ON
BACKEND_metal := GGML_METAL=ON
BACKEND_rocm := GGML_HIP=ON
BACKEND_vulkan := GGML_VULKAN=ON
ifndef BACKEND_$(BACKEND)
$(error BACKEND must be cpu, cuda, metal, rocm or vulkan)
endif

UV := .tools/bin/uv
INSTALLED := .venv/.llama-$(BACKEND)
KERNELS := .venv/.kernels
NATIVE := $(wildcard worker/kernels/native/*)
OTHER_NATIVE := $(wildcard benchmarks/*.cpp tests/kernels/*.cpp tests/kernels/*.h)
# No video, no TLS, no "common" library.
UNUSED_PARTS := -DMTMD_VIDEO=OFF -DLLAMA_OPENSSL=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/library-only.cmake
# Every build has RPC. Left alone, that would link to libibverbs wherever it found it.
BACKENDS := $(BACKEND_$(BACKEND)) GGML_RPC=ON GGML_RPC_RDMA=OFF \
	TOKENLOOM_METAL=$(if $(filter metal,$(BACKEND)),ON,OFF)
AMX_FIX := CMAKE_PROJECT_ggml_INCLUDE=$(CURDIR)/scripts/amx.cmake

.PHONY: run test lint bench setup pins

run: setup
	@.venv/bin/python scripts/demo.py $(MODEL)

test: setup
	.venv/bin/pytest

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/clang-format --dry-run --Werror $(NATIVE) $(OTHER_NATIVE)
	.venv/bin/python scripts/tidy.py

bench: setup
	peer=$$(.venv/bin/python -m benchmarks.peer_build) && \
		.venv/bin/tokenloom bench --llama-server "$$peer" $(ARGS)

setup: $(KERNELS)

pins: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --extra dev --no-header \
		--no-annotate pyproject.toml -o constraints.txt

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

# The back ends and the fix go in as config settings because uv keys its wheel cache on those.
$(INSTALLED): pyproject.toml constraints.txt scripts/amx.cmake | $(UV)
	@echo "Installing into .venv. The first build of llama.cpp takes several minutes."
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	CMAKE_ARGS="$(UNUSED_PARTS) $(CMAKE_ARGS)" $(UV) pip install --python .venv \
		--constraint constraints.txt --editable ".[dev]" --reinstall-package llama-cpp-python \
		--reinstall-package tokenloom \
		$(patsubst %,--config-settings-package llama-cpp-python:cmake.define.%,$(BACKENDS) $(AMX_FIX))
	@rm -f .venv/.llama-* .venv/.backend-*
	@touch $@ $(KERNELS)

# Installing the package has built them. This is for when they have changed since.
$(KERNELS): $(NATIVE) setup.py | $(INSTALLED)
	@[ -z "$$(find $^ -newer $@ 2>&1)" ] || .venv/bin/python setup.py --quiet build_ext --inplace
	@touch $@
