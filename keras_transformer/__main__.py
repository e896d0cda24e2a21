"""`python -m keras_transformer`. Python has imported the whole package by now."""

import os
import sys

from keras_transformer.cli.main import main

# TensorFlow imports JAX if it is installed, and that sets a level which would pass for the user's.
if "jax" in sys.modules and os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1":
    del os.environ["TF_CPP_MIN_LOG_LEVEL"]

raise SystemExit(main())
