# make lab        open your own copy of the lessons (ARGS goes to `extautograd lab`)
# make test       lint, types, tests, doctests, and every notebook under nbval
# make notebooks  re-execute the stored lessons
# make bench      measure speed
#
# Each sets up .venv first. With an empty VENV (`make test VENV=`) they use the active
# environment, such as the conda one, and install nothing.

PYTHON ?= python3
VENV ?= .venv
BIN := $(if $(VENV),$(VENV)/bin/)
READY := $(if $(VENV),$(VENV)/installed)

.PHONY: lab test lint notebooks bench prerequisites

lab: $(READY)
	$(BIN)extautograd lab $(ARGS)

test: lint
	$(BIN)python -m pytest --nbval tests extautograd notebooks

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)clang-format --dry-run --Werror $$(find native -name '*.[ch]' -o -name '*.cpp')
	$(BIN)mypy

notebooks: $(READY)
	$(BIN)python scripts/refresh_notebooks.py $(ARGS)

bench: $(READY)
	$(BIN)python benchmarks/overhead.py
	$(BIN)python benchmarks/jacobian.py

prerequisites:
	@sh scripts/prerequisites.sh "$(PYTHON)"

$(VENV)/installed: pyproject.toml constraints.txt | prerequisites
	$(PYTHON) -m venv $(VENV)
	$(BIN)python -m pip install --constraint constraints.txt --editable ".[course,dev]"
	touch $@
