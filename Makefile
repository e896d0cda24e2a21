PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
PORTABLE := tests/layers tests/decoding tests/model tests/data/test_batching.py \
	tests/fitting/test_loss.py tests/fitting/test_outputs.py tests/fitting/test_lost_masks.py \
	tests/fitting/test_jax_steps.py
CORE := tests/layers/test_contract.py tests/layers/test_attention.py tests/decoding/test_step.py \
	tests/fitting/test_mirrored.py tests/serving/test_export.py tests/test_formats.py \
	tests/fitting/test_fast_paths.py tests/decoding/test_pieces.py tests/layers/test_kernels.py
OLD_TENSORFLOW := $(abspath $(VENV))/tensorflow-2.20

.PHONY: demo test lint test-all test-slow test-jax test-torch test-newest-keras

demo: $(VENV)/.has-examples
	$(BIN)/python examples/pronounce.py
	echo "I love you very much" | $(BIN)/keras-transformer translate saved_models/en_es

test: $(VENV)/.has-test
	$(PYTEST) -m "not slow"

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-all: test test-slow test-jax test-torch test-newest-keras

test-slow: $(VENV)/.has-test $(VENV)/.has-oracle $(VENV)/.old-tensorflow
	OLD_TENSORFLOW=$(OLD_TENSORFLOW) $(PYTEST) -m slow

test-jax: $(VENV)/.has-test $(VENV)/.has-oracle
	KERAS_BACKEND=jax JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(PYTEST) -m "not slow" $(PORTABLE)

test-torch: $(VENV)/.has-test $(VENV)/.has-oracle
	KERAS_BACKEND=torch $(PYTEST) -m "not slow" $(PORTABLE)

# keras-nlp holds the environment at Keras 3.15, so 3.16 is laid over it.
test-newest-keras: $(VENV)/.has-test
	$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/newest-keras "keras>=3.16,<3.17"
	PYTHONPATH=$(abspath $(VENV))/newest-keras $(PYTEST) $(CORE)

# What TF Serving 2.20 is built from. Only their C++ libraries are loaded, so they need nothing else.
$(VENV)/.old-tensorflow: | $(BIN)/python
	$(BIN)/pip install -q --upgrade --no-deps --no-compile --target $(OLD_TENSORFLOW) \
		"tensorflow==2.20.*" "tensorflow-text==2.20.*"
	touch $@

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
