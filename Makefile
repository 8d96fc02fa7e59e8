PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/pytest -n 2 --dist worksteal --nbmake --nbmake-timeout=900

.PHONY: demo test test-all lint bench package-check

demo: $(READY)
	mkdir -p runs
	$(BIN)/jaxrl train ppo CartPole-v1 --seeds 64 --plot runs/demo.png

test: lint
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST) -m "not slow" tests notebooks/01_*.ipynb

test-all: lint
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST) -rP tests notebooks

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# `make bench PARTS="rejax scaling"` runs only those parts.
bench: $(READY) .venv-rejax/.ready .venv-sb3/.ready
	$(BIN)/python benchmarks/run.py $(PARTS)

package-check: $(READY)-dev
	$(BIN)/python tests/check_package.py $(or $(PYTHONS),python3.11 python3.12)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(READY)-dev: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# rejax needs an older gymnax, and otherwise gets the same versions as we do.
.venv-rejax/.ready: constraints.txt
	$(PYTHON) -m venv .venv-rejax
	grep -E '^(jax|jaxlib|flax|optax|distrax|tfp-nightly)==' constraints.txt > .venv-rejax/pins.txt
	.venv-rejax/bin/pip install --quiet -c .venv-rejax/pins.txt rejax==0.1.3 gymnax==0.0.9
	touch $@

.venv-sb3/.ready:
	$(PYTHON) -m venv .venv-sb3
	.venv-sb3/bin/pip install --quiet torch==2.13.0 stable-baselines3==2.9.2
	touch $@
