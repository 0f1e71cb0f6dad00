# make lab           open your own copy of the lessons (ARGS goes to `extautograd lab`)
# make test          lint, types, tests, doctests, and every lesson under nbval
# make test-wheel    install the wheel outside the checkout, and run a lesson from it
# make test-browser  work through a lesson in JupyterLab, in headless Chromium
# make test-oldest   the tests and lessons on the oldest torch that is supported
# make test-newest   the same on the newest release
# make notebooks     re-execute the stored lessons
# make bench         measure speed
#
# Each sets up .venv first. With an empty VENV (`make test VENV=`) they use the active
# environment, such as the conda one, and install nothing.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
THREADS ?= 1
BIN := $(if $(VENV),$(VENV)/bin/)
READY := $(if $(VENV),$(VENV)/installed)
OLDEST := $(shell sed -n 's/^ *"torch>=\(.*\)",/\1/p' pyproject.toml)
# A lesson's cells share a kernel, so each file stays with one worker.
SUITE = -m pytest --nbval -n $(JOBS) --dist loadfile tests extautograd notebooks $(ARGS)

.PHONY: lab test lint test-wheel test-browser test-oldest test-newest notebooks bench prerequisites

lab: $(READY)
	$(BIN)extautograd lab $(ARGS)

test: lint
	OMP_NUM_THREADS=$(THREADS) $(BIN)python $(SUITE)

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)clang-format --dry-run --Werror $$(find native tests -name '*.[ch]' -o -name '*.cpp')
	$(BIN)mypy

test-wheel: $(READY)
	bash scripts/try_wheel.sh "$(BIN)python"

test-browser: $(READY)
	$(if $(VENV),$(BIN)python -m pip install --quiet --constraint constraints.txt -e ".[browser]")
	$(BIN)python -m pytest tests/browser/lab.py $(ARGS)

# These leave constraints.txt out, so every other package is at its newest too.
test-oldest: TORCH = torch==$(OLDEST)
test-newest: TORCH = torch
test-oldest test-newest: test-%: | prerequisites
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --upgrade "$(TORCH)" --editable ".[course,dev]"
	OMP_NUM_THREADS=$(THREADS) .venv-$*/bin/python $(SUITE)

notebooks: $(READY)
	$(BIN)python scripts/refresh_notebooks.py $(ARGS)

bench: $(READY)
	for name in overhead jacobian steps executors sparse build; do \
		$(BIN)python benchmarks/$$name.py || exit; \
	done

prerequisites:
	@sh scripts/prerequisites.sh "$(PYTHON)"

$(VENV)/installed: pyproject.toml constraints.txt | prerequisites
	$(PYTHON) -m venv $(VENV)
	$(BIN)python -m pip install --constraint constraints.txt --editable ".[course,dev]"
	touch $@
