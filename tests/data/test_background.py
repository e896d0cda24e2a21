"""`tf.data` loads batches on threads of its own, which must never keep a process from ending."""

import gc

import pytest

import keras_transformer as kt
from keras_transformer.data.batching import Batches
from keras_transformer.data.dataset import from_position
from tests import support, workers

pytestmark = pytest.mark.tensorflow

ENDS_WHILE_PREFETCHING = """
import threading, time
import keras_transformer as kt
from keras_transformer.data.batching import Batches
from tests import support

def slow(*arguments, real=Batches.batch, lock=threading.Lock()):
    with lock:
        print("begun", flush=True)
        time.sleep(0.3)
        print("ended", flush=True)
        return real(*arguments)

Batches.batch, pairs = slow, support.number_pairs(300)
tokenizer = kt.Tokenizer.train([text for pair in pairs for text in pair], 400)
iterators = [iter(kt.make_dataset(pairs, tokenizer, 32).prefetch(50)) for _ in range(2)]
for iterator in iterators:
    next(iterator)
"""


@pytest.mark.slow
def test_a_process_ends_while_batches_are_being_prefetched(tmp_path):
    with workers.started(["-c", ENDS_WHILE_PREFETCHING], tmp_path) as process:
        assert process.wait(300) == 0
    assert 2 < process.output().count("begun") == process.output().count("ended") < 20


def test_no_garbage_is_collected_while_a_batch_is_loaded(tokenizer, monkeypatch):
    collects, real = [], Batches.batch
    monkeypatch.setattr(Batches, "batch", lambda *x: collects.append(gc.isenabled()) or real(*x))
    assert list(kt.make_dataset(support.number_pairs(20), tokenizer, 32))
    assert collects and not any(collects) and gc.isenabled()


def test_nothing_past_the_end_is_prefetched(tokenizer, monkeypatch):
    batches, asked = Batches(support.number_pairs(20), tokenizer, None, 32, 32), []
    monkeypatch.setattr(batches, "at", lambda at, *_: asked.append(at) or batches.batch(0, 0))
    list(from_position(batches, 3, end=5).take(4))
    assert asked[:4] == [3, 4, 4, 4]
