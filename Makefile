# `make demo` and `make test` set everything up on a fresh machine.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: install demo test lint typecheck test-lowest test-gpu test-slurm bench gauntlet docs

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) scripts/install.py $(VENV)
	touch $@

demo: $(READY)
	$(BIN)/ftlaunch recipe=sft_lora

test: lint typecheck
	$(BIN)/pytest -n 2 --dist loadfile -m "not slurm"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy does not follow setuptools' package-dir, so it checks a copy laid out as the package is installed.
typecheck: $(READY)
	rm -rf build/mypy && mkdir -p build/mypy
	cp -Rp launcher build/mypy/ftlaunch && cp -Rp recipes configs build/mypy/ftlaunch/
	MYPYPATH=build/mypy $(BIN)/mypy build/mypy/ftlaunch scripts

test-lowest:
	$(PYTHON) scripts/install.py build/lowest constraints-lowest.txt
	build/lowest/bin/pytest -m "not slurm" $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

test-slurm: $(READY)
	@scripts/slurm_cluster.sh $(BIN)/pytest -m slurm tests/cluster || \
	  { status=$$?; [ $$status -eq 77 ] && echo "skipped: SLURM cannot start here" || exit $$status; }

bench: $(READY)
	$(BIN)/python scripts/bench.py $(ARGS)

gauntlet: $(READY)
	$(BIN)/python scripts/gauntlet.py $(ARGS)

docs: $(READY)
	$(BIN)/python scripts/write_docs.py
