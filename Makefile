# `make run` and `make test` set everything up. Add BACKEND=cuda or BACKEND=metal for a GPU.
PYTHON ?= python3
# Without BACKEND, keep the build that is installed.
BACKEND ?= $(or $(patsubst .venv/.backend-%,%,$(wildcard .venv/.backend-*)),cpu)

BACKEND_cpu := GGML_METAL=OFF
BACKEND_cuda := GGML_CUDA=ON
BACKEND_metal := GGML_METAL=ON
ifndef BACKEND_$(BACKEND)
$(error BACKEND must be cpu, cuda or metal)
endif

UV := .tools/bin/uv
INSTALLED := .venv/.backend-$(BACKEND)
KERNELS := .venv/.kernels
NATIVE := $(wildcard worker/kernels/native/*)
OTHER_NATIVE := $(wildcard benchmarks/*.cpp tests/kernels/*.cpp tests/kernels/*.h)
# No multimodal library, no TLS, no "common" library.
UNUSED_PARTS := -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/library-only.cmake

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

# The back end goes in as a config setting because uv keys its wheel cache on those.
$(INSTALLED): pyproject.toml constraints.txt | $(UV)
	@echo "Installing into .venv. The first build of llama.cpp takes several minutes."
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	CMAKE_ARGS="$(UNUSED_PARTS) $(CMAKE_ARGS)" $(UV) pip install --python .venv \
		--constraint constraints.txt --editable ".[dev]" --reinstall-package llama-cpp-python \
		--reinstall-package tokenloom \
		--config-settings-package llama-cpp-python:cmake.define.$(BACKEND_$(BACKEND))
	@rm -f .venv/.backend-*
	@touch $@ $(KERNELS)

# Installing the package has built them. This is for when they have changed since.
$(KERNELS): $(NATIVE) setup.py | $(INSTALLED)
	@[ -z "$$(find $^ -newer $@ 2>&1)" ] || .venv/bin/python setup.py --quiet build_ext --inplace
	@touch $@
