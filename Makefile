PYTHON ?= python3
# The development version of torch. The package itself accepts a range.
TORCH ?= 2.13.0
VENV ?= .venv
CHROMIUM ?= chromium
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet torch==$(TORCH) --editable

.PHONY: demo test quick lint pytest test-torch-range bench bench-gpu survey docs pictures

demo: $(VENV)/.base
	$(BIN)/phantomgrad demo

test: lint pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The rules on small models, in one process: for the inner loop.
quick: $(VENV)/.dev
	$(BIN)/pytest -k "not recomputed" tests/test_explain.py tests/loop/test_watch.py \
		$(addprefix tests/audit/test_,api.py backward_pass.py rounding.py stop_gradient.py wrong_backward.py)

# The oldest and the newest torch that are supported. Each downloads several gigabytes.
test-torch-range:
	$(MAKE) pytest TORCH=2.9.1 VENV=.venv-2.9
	$(MAKE) pytest TORCH=2.14.1 VENV=.venv-2.14

bench: $(VENV)/.dev
	for benchmark in benchmarks/[a-z]*.py; do echo "== $$benchmark"; $(BIN)/python $$benchmark || exit; done

# It needs an 80 GB GPU, and runs in your own environment, which has the torch build for it.
bench-gpu:
	$(PYTHON) -m pip install --quiet --editable . --requirement benchmarks/gpu/requirements.txt
	$(PYTHON) benchmarks/gpu/audit.py

# Public libraries, in an environment of their own.
survey: .venv-survey/.ready
	.venv-survey/bin/python survey/run.py

docs: $(VENV)/.base
	$(BIN)/phantomgrad explain --markdown > docs/rules.md

# The README's pictures. The tutorial's script has findings, for which the exit status is 10.
pictures: $(VENV)/.base
	$(BIN)/phantomgrad lab life --size 20 --generations 150 --lr 0.5 --figure docs/images/life.png
	$(BIN)/phantomgrad run --html $(VENV)/report.html examples/tutorial/train.py; test $$? = 10
	$(CHROMIUM) --headless --no-sandbox --hide-scrollbars --window-size=1100,920 \
		--screenshot=docs/images/report.png $(VENV)/report.html

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) '.[dev]'
	touch $@

.venv-survey/.ready: pyproject.toml survey/requirements.txt survey/requirements-no-deps.txt
	$(PYTHON) -m venv .venv-survey
	.venv-survey/bin/python -m pip install --quiet torch==$(TORCH)
	.venv-survey/bin/python -m pip install --quiet --requirement survey/requirements.txt --editable .
	.venv-survey/bin/python -m pip install --quiet --no-deps --requirement survey/requirements-no-deps.txt
	touch $@
