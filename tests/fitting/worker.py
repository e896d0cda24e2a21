"""One worker of `test_multi_worker`: fits in several ways, and pickles what it saw."""

import pickle
from pathlib import Path

import keras
import tensorflow as tf

import keras_transformer as kt
from tests.fitting.test_mirrored import INPUTS, LABELS, slim_model


def compiled(strategy):
    with strategy.scope():
        model = slim_model()
        model.compile(keras.optimizers.SGD(1.0, global_clipnorm=0.2, gradient_accumulation_steps=2))
    return model


def lopsided(model):
    saving = [keras.callbacks.ModelCheckpoint("saved.keras"), keras.callbacks.CSVLogger("log.csv")]
    fit = {"shuffle": False, "validation_data": (INPUTS, LABELS), "callbacks": saving}
    history = model.fit(INPUTS, LABELS, batch_size=5, epochs=2, verbose=0, **fit)
    return {
        "weights": model.get_weights(),
        "logs": {name: values[-1] for name, values in history.history.items()},
        "evaluate": model.evaluate(INPUTS, LABELS, batch_size=5, verbose=0),
        "predict": model.predict(INPUTS, batch_size=5, verbose=0),
    }


def steps_taken(model, dataset, stop_at=None):
    steps = []

    def count(batch, logs):
        steps.append(batch)
        model.stop_training = len(steps) == stop_at

    counter = keras.callbacks.LambdaCallback(on_train_batch_end=count)
    model.fit(dataset, epochs=2, callbacks=[counter], verbose=0)
    return len(steps)


def rows_read(strategy):
    """This worker's sources in each of two epochs."""
    texts = [str(number) for number in range(60)]
    tokenizer = kt.Tokenizer.train(texts, kind="char")
    dataset = kt.make_dataset(list(zip(texts, texts, strict=True)), tokenizer, 40)
    shard = strategy.experimental_distribute_dataset(dataset)

    def sources(batch):
        (ids,) = strategy.experimental_local_results(batch[0]["source"])
        return tokenizer.decode(ids.numpy())

    return [[text for batch in shard for text in sources(batch)] for _ in range(2)]


def main():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index, model = strategy.cluster_resolver.task_id, compiled(strategy)
    seen = lopsided(model)
    batches = tf.data.Dataset.from_tensor_slices((INPUTS, LABELS)).batch(1)
    uneven = strategy.distribute_datasets_from_function(lambda _: batches.take(2 + 3 * index))
    seen["uneven steps"] = steps_taken(model, uneven)
    seen["stopped steps"] = steps_taken(model, uneven, stop_at=3 if index else None)
    seen["last weights"], seen["rows"] = model.get_weights(), rows_read(strategy)
    Path("seen.pickle").write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main()
