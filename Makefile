PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test test-nodes lint wheel-check benchmarks constraints

demo: .venv/.installed
	$(BIN)/xmr demo

test: .venv/.installed-dev
	$(BIN)/pytest

# In namespaces of its own, the test reaches no network and can leave no process.
test-nodes: .venv/.installed-dev
	$(BIN)/python -c "from xmr.encoders.registry import choose_encoders; choose_encoders('light')"
	unshare --net --mount --pid --fork --mount-proc --kill-child sh -c '$(BIN)/pytest -m nodes tests/cluster; exit $$?'

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check:
	PYTHON=$(PYTHON) bash .ci/check-wheel

benchmarks: .venv/.installed-dev
	$(BIN)/python -m benchmarks

# Resolves the latest releases. Run the tests before committing the result.
constraints:
	uv pip compile --quiet --upgrade --universal --python-version $(PYTHON_VERSION) --extra dev \
	  --no-annotate --no-header --output-file constraints.txt pyproject.toml

# Named by version, so that an environment of another Python is replaced.
.venv/.python$(PYTHON_VERSION):
	@$(PYTHON) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null || \
	  { echo "xmr needs Python $(PYTHON_VERSION): run 'uv python install $(PYTHON_VERSION)', or pass PYTHON=/path/to/python$(PYTHON_VERSION)." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.installed: pyproject.toml constraints.txt .venv/.python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --constraint constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt .venv/.python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --constraint constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
