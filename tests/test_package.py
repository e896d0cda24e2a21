import pytest

from tests import support

UNCHANGED_BY_IMPORT = """
import logging, os, random, signal, sys, warnings
import keras, numpy as np, sentencepiece

def state():
    return (
        dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), list(sys.meta_path),
        list(warnings.filters), list(logging.root.handlers), signal.getsignal(signal.SIGINT),
        keras.config.dtype_policy().name,
    )

before = state()
from keras_transformer import *
assert state() == before and EncoderBlock
assert not {"keras_hub", "tensorflow_text", "sacrebleu", "transformers"} & set(sys.modules)
"""


@pytest.mark.slow
def test_importing_changes_no_global_state_and_loads_no_extra():
    support.python("-c", UNCHANGED_BY_IMPORT)
