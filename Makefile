# Needs only make and Python 3.11 or newer. To choose the interpreter: make PYTHON=python3.13
PYTHON ?= python3
VENV ?= .venv
PIP = -m pip --disable-pip-version-check
# The tests start hundreds of processes, and each would compile Carpool again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-real simulate chaos soak lint bench docs constraints

demo: $(VENV)/.runtime
	$(VENV)/bin/carpool demo $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-long: $(VENV)/.dev
	$(VENV)/bin/pytest -m long $(ARGS)

test-real: $(VENV)/.dev
	$(VENV)/bin/pytest -m real $(ARGS)

simulate: $(VENV)/.dev
	$(VENV)/bin/python -m tests.simulation $(ARGS)

chaos: $(VENV)/.dev
	$(VENV)/bin/python -m tests.chaos $(ARGS)

soak: $(VENV)/.dev
	$(VENV)/bin/python -m tests.chaos.soak $(ARGS)

docs: $(VENV)/.dev
	$(VENV)/bin/python -m docs.generate

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/pyright

bench: $(VENV)/.dev
	$(VENV)/bin/python -m benchmarks $(ARGS)

# Pins the newest versions that pyproject.toml allows. Run it with the oldest supported Python.
constraints:
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/python $(PIP) install --quiet -e '.[dev]'
	build/constraints/bin/python $(PIP) list --format=freeze --exclude-editable \
		--exclude pip --exclude setuptools > build/constraints/pins
	mv build/constraints/pins constraints.txt
	rm -r build/constraints

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Carpool needs Python 3.11 or newer. Name one: make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(VENV)/bin/pip
	@echo "Installing Carpool into $(VENV)"
	$(VENV)/bin/python $(PIP) install --quiet -c constraints.txt -e .
	@touch $@

# With uv, because pip takes minutes over so many packages.
$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/pip
	@echo "Installing Carpool and its development tools into $(VENV)"
	$(VENV)/bin/python $(PIP) install --quiet -c constraints.txt uv
	$(VENV)/bin/uv --system-certs pip install --quiet --python $(VENV) -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.runtime
