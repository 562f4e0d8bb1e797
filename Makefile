PYTHON ?= python3
VENV ?= .venv
# The release that the figures in docs/ were measured with. Any from 2.11 on should do.
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS = 5.17.0
# The pretend GPUs need a CUDA build of torch, but no driver.
CUDA_TORCH = 2.14.1

# The install compiles nothing, so with this set every test process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(VENV)/bin
# Each worker starts on its own half of the tests, and the one that ends first takes over some of the other's.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-full test-quick test-oldest test-devices test-install checks collect lint docs

demo: $(VENV)/with-demo
	$(BIN)/python -c "from skimage import data, io; io.imsave('$(VENV)/cat.png', data.chelsea())"
	$(BIN)/mm-models ask "Describe this photo in one sentence." $(VENV)/cat.png

test: checks
	$(PYTEST) --one-family

test-full: checks
	$(PYTEST) -m ""

test-quick: $(VENV)/with-dev
	$(PYTEST) tests/conformance tests/core tests/processing tests/checkpoint_files tests/layers tests/test_structure.py \
		-m "not slow and not exhaustive"

# The kernels, the data readers, the server and batch runs do not touch transformers.
test-oldest: $(VENV)/with-dev $(VENV)/transformers-$(OLDEST_TRANSFORMERS)
	PYTHONPATH=$(abspath $(VENV))/transformers-$(OLDEST_TRANSFORMERS) $(PYTEST) -m "not real_weights and not exhaustive" \
		--ignore tests/kernels --ignore tests/data --ignore tests/serving --ignore tests/batch

test-devices: $(VENV)/with-dev $(VENV)/torch-$(CUDA_TORCH)
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(abspath $(VENV))/torch-$(CUDA_TORCH) $(PYTEST) -m "" tests/devices

test-install: $(VENV)/with-dev
	scripts/check_install.sh $(BIN)/python

# Side by side. Collecting compiles what the tests import, which each worker would otherwise do for itself.
checks: $(VENV)/with-dev
	$(MAKE) --no-print-directory --jobs 2 lint collect docs

collect: $(VENV)/with-dev
	$(BIN)/python -m pytest --collect-only >/dev/null || true  # the tests' own run shows any error

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/with-dev
	$(BIN)/mkdocs build --strict --quiet

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Python compiles the few modules that it imports. Compiling all of them would only slow the install.
$(VENV)/with-demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)"
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[demo]"
	touch $@

# uv installs these 200 packages in a quarter of pip's time.
$(VENV)/with-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" "uv>=0.14"
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --editable ".[dev]"
	touch $@

$(VENV)/transformers-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@ "transformers==$*"

$(VENV)/torch-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@ "torch==$*"
