# `make demo` and `make test` set everything up on a fresh machine.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
READY := $(VENV)/.installed

SIM := build/sim
SIM_READY := $(SIM)/.installed
SIMULATE := $(SIM)/bin/python -m tests.simulator
CUDA_HEADERS := "nvidia-cuda-crt==13.0.*" "nvidia-cuda-cccl==13.0.*"
# Three workers keep two cores busy, since tests also wait for signals and time limits.
ON_CPU := -n 3 --dist loadfile --no-loadscope-reorder -m "not (gpu or simulator or slurm or kubernetes or windows)"
# Exit status 77 means that this machine lacks what the command needs, and the command has said what.
OR_SKIP = || { status=$$?; [ $$status -eq 77 ] && echo "skipped" || exit $$status; }

.PHONY: install demo test lint typecheck pytest test-release test-lowest test-gpu test-sim test-slurm test-windows
.PHONY: test-kubernetes test-architectures gpu-report model-step bench gauntlet gauntlet-rl docs site

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) scripts/install.py $(VENV)
	touch $@

demo: $(READY)
	$(BIN)/ftlaunch recipe=sft_lora

test: lint
	@$(MAKE) --no-print-directory --jobs=2 typecheck pytest

pytest: $(READY)
	$(BIN)/pytest $(ON_CPU) --tier=quick $(ARGS)

test-release: $(READY) $(SIM_READY)
	$(BIN)/pytest $(ON_CPU) --tier=release $(ARGS)
	$(SIMULATE) 2xa100 pytest -n 2 -m "(gpu or simulator) and not slurm" --tier=release $(ARGS)
	@$(MAKE) --no-print-directory test-architectures test-lowest test-slurm test-kubernetes test-windows

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir, so it checks a copy laid out as the package is installed.
typecheck: $(READY)
	rm -rf build/mypy && mkdir -p build/mypy
	cp -Rp launcher build/mypy/ftlaunch && cp -Rp recipes configs build/mypy/ftlaunch/
	MYPYPATH=build/mypy $(BIN)/mypy build/mypy/ftlaunch scripts

test-lowest:
	$(PYTHON) scripts/install.py build/lowest --constraints constraints-lowest.txt --torch 2.11.0 --also $(CUDA_HEADERS)
	build/lowest/bin/pytest $(ON_CPU) $(ARGS)
	build/lowest/bin/python -m tests.simulator 2xa100 pytest -n 2 -m "(gpu or simulator) and not slurm" $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu $(ARGS)

test-architectures: $(READY)
	$(BIN)/python -m tests.architectures $(ARGS)

$(SIM_READY): pyproject.toml
	$(PYTHON) scripts/install.py $(SIM) --torch 2.14.1 --extra test --also $(CUDA_HEADERS)
	touch $@

test-sim: $(SIM_READY)
	$(SIMULATE) 2xa100 pytest -n 2 -m "(gpu or simulator) and not slurm" --tier=quick $(ARGS)
	@$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going sim-t4 sim-h100

sim-%: $(SIM_READY)
	$(SIMULATE) $* pytest tests/gpu -m each_gpu --tier=quick $(ARGS)

test-slurm: $(READY) $(SIM_READY)
	@{ scripts/slurm_cluster.sh $(BIN)/pytest -m "slurm and not simulator" tests/cluster && \
	  scripts/slurm_cluster.sh $(SIMULATE) 2xa100 pytest -m "slurm and simulator" tests/cluster; } $(OR_SKIP)

test-kubernetes: $(READY)
	@scripts/kubernetes_cluster.sh $(BIN)/pytest -m kubernetes tests/cluster $(ARGS) $(OR_SKIP)

test-windows:
	@scripts/wine.sh -m pytest -p no:cacheprovider tests/windows $(ARGS) </dev/null $(OR_SKIP)

# It installs nothing: a machine without a network runs it with the Python that has ftlaunch.
gpu-report:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) scripts/gpu_report.py $(ARGS)

# Liger is only the peer, so it goes into a folder of its own.
model-step: $(SIM_READY)
	test -d build/liger || $(SIM)/bin/python -m pip install --quiet --no-deps --target build/liger liger-kernel==0.8.7
	PYTHONPATH=build/liger $(SIMULATE) h100 python scripts/model_step.py $(ARGS)

bench: $(READY)
	$(BIN)/python scripts/bench.py $(ARGS)

gauntlet-rl: $(READY)
	$(BIN)/python scripts/gauntlet_rl.py $(ARGS)

gauntlet: $(READY)
	$(BIN)/python scripts/gauntlet.py $(ARGS)

docs: $(READY)
	$(BIN)/python scripts/write_docs.py

site: $(READY)
	$(BIN)/mkdocs build --strict
