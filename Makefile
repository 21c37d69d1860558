# Each command makes its own virtual environment, with the Python that PYTHON names.
PYTHON ?= python3
TEST_VENV ?= .venv-test
PYTEST_ARGS ?=

.PHONY: demo test test-slow test-optimized fuzz lint docs

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

PYTEST = $(TEST_VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal

test: $(TEST_VENV)/installed
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: $(TEST_VENV)/installed
	$(PYTEST) -m slow $(PYTEST_ARGS)

# The two above turn XLA's optimizations off, for speed. This repeats a sample with them on.
test-optimized: $(TEST_VENV)/installed
	XLA_DEFAULTS=1 $(PYTEST) @tests/optimized.txt $(PYTEST_ARGS)

# Holds generated programs to dense autodiff, generated fits to SciPy, and kfac to Adam.
PROGRAMS ?= 2000
FITS ?= 2000
TASKS ?= 1000
fuzz: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/python -m tests.fuzz $(PROGRAMS)
	$(TEST_VENV)/bin/python -m tests.fits $(FITS)
	$(TEST_VENV)/bin/python -m tests.optim.tasks $(TASKS)

lint: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/ruff check .
	$(TEST_VENV)/bin/ruff format --check .
	$(TEST_VENV)/bin/mypy

# The site's first page is build/site/index.html. For search, run .venv-docs/bin/mkdocs serve.
docs: .venv-docs/installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build

.venv-docs/installed: docs/site/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv-demo/installed: EXTRA = demo
$(TEST_VENV)/installed: EXTRA = test
.venv-demo/installed $(TEST_VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jaxcurv needs Python 3.11 or later. Name one: make PYTHON=python3.12 ..."; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[$(EXTRA)]'
	touch $@
