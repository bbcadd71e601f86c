PYTHON ?= python$(shell cat .python-version)
# pip reads these for the build backend's environment too, which --constraint does not reach.
PINNED := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt

.PHONY: demo test test-lowest test-newest constraints

demo: .venv/.installed
	.venv/bin/sigmaview demo

test: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile

# Each "name>=version" of pyproject.toml is installed as "name==version".
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip install --constraint .venv-lowest/lowest.txt --editable ".[dev]"
	.venv-lowest/bin/pytest

test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --editable ".[dev]"
	.venv-newest/bin/pytest

# Move the pins to the newest versions, once the tests pass on them.
constraints: test-newest
	.venv-newest/bin/pip install hatchling editables
	.venv-newest/bin/pip list --format freeze --exclude sigmaview --exclude pip | sed 's/+.*//' > constraints.txt

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/pip
	$(PINNED) .venv/bin/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | .venv/bin/pip
	$(PINNED) .venv/bin/pip install --editable ".[dev]"
	touch $@ .venv/.installed
