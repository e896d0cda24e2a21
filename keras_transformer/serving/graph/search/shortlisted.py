"""A search that scores only a shortlist of the vocabulary.

Each sentence has a list of its own, so its answer does not depend on its batch. The search knows
nothing of this: its tokens are places in those lists, which all begin with the common tokens.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.backend import kernels
from keras_transformer.decoding.engine import Engine, Job, search
from keras_transformer.decoding.replay.replay import Replay
from keras_transformer.decoding.search.loop import Outcome
from keras_transformer.decoding.search.task import SearchOptions, Task
from keras_transformer.layers.protocol import Decoding
from keras_transformer.serving.graph.prepared.loading import Prepared
from keras_transformer.translation.shortlist import Shortlist


def as_a_product(replay: Replay) -> tuple[tf.Tensor, tf.Tensor]:
    """The kernel and the bias that the model's last layers come to, whatever their kind."""
    body, head = replay.without_head()
    width = body.graph.vocab_size
    logits = tf.cast(head(tf.eye(width + 1, width)[None])[0], tf.float32)
    return logits[:-1] - logits[-1], logits[-1]


class Lexicon(NamedTuple):
    """A `Shortlist`'s arrays of these names."""

    candidates: tf.Tensor
    scores: tf.Tensor
    prior: tf.Tensor

    @classmethod
    def of(cls, shortlist: Shortlist) -> "Lexicon":
        return cls(*(tf.Variable(getattr(shortlist, name)) for name in cls._fields))

    def own_tokens(self, source: tf.Tensor, pad_id: int, count: int) -> tf.Tensor:
        """`[batch, count]`."""
        source, vocab, batch = tf.cast(source, tf.int32), self.prior.shape[0], tf.shape(source)[0]
        known = tf.minimum(source, self.scores.shape[0] - 1)  # A table may have spare rows.
        scores = tf.gather(self.scores, known) * tf.cast(source != pad_id, tf.float32)[:, :, None]
        cells = tf.gather(self.candidates, known) + tf.range(batch)[:, None, None] * vocab
        sums = tf.reshape(tf.math.unsorted_segment_sum(scores, cells, batch * vocab), (-1, vocab))
        return tf.math.top_k(sums + self.prior, count, sorted=False).indices


class _Head(NamedTuple):
    common: tf.Tensor  # [width, common]
    common_bias: tf.Tensor
    vectors: tf.Tensor  # [vocab, width]
    bias: tf.Tensor
    lexicon: Lexicon


class Shortlisted(Engine):
    """Once it has been traced, the export must hold its `modules`.

    Args:
        rest: Added to the logit that stands for all the tokens left out.
        device: Where an export keeps its matrices.
    """

    def __init__(self, replay: Replay, shortlist: Shortlist, rest: float, device: str) -> None:
        super().__init__(replay)
        self.shortlist, self._rest, self._device = shortlist, rest, device
        self._lexicon = Lexicon.of(shortlist)
        self._head: Callable[[], _Head] = self._made_head
        self.modules: list[Any] = [*self._lexicon]

    def _made_head(self) -> _Head:
        kernel, bias = as_a_product(self.replay)
        vectors, common = tf.transpose(kernel), self.shortlist.common
        # The padding is never written. Its place stands for all the tokens that are left out, so
        # that the others' probabilities, and with them a confidence, stay near the model's.
        others, is_rest = (
            np.flatnonzero(self.shortlist.prior >= 0),
            common == self.replay.ids.pad_id,
        )
        rest, rest_bias = (tf.reduce_mean(tf.gather(x, others), 0) for x in (vectors, bias))
        return _Head(
            tf.transpose(tf.where(is_rest[:, None], rest, tf.gather(vectors, common))),
            tf.where(is_rest, rest_bias + self._rest, tf.gather(bias, common)),
            vectors,
            bias,
            tf.nest.map_structure(tf.convert_to_tensor, self._lexicon),
        )

    def search_in_export(self, job: Job, options: SearchOptions) -> Outcome:
        """`search`, with matrices that are made at loading, from the weights as they are stored."""
        self.modules.append(prepared := Prepared(self._made_head, self._device))
        engine = copy.copy(self)
        engine._head = functools.partial(prepared.opened, prepared.read())
        return engine.search(job, options)

    def search_whole(self, job: Job, options: SearchOptions, capacity: Any, time: Any) -> Outcome:
        def places(ids: Any) -> Any:
            return tuple(np.searchsorted(self.shortlist.common, ids).tolist())

        named = ("banned_tokens", "end_tokens", "blank_ids")
        options = dataclasses.replace(options, **{x: places(getattr(options, x)) for x in named})
        pad, start, end = places(self.replay.ids)
        task = Task(options, pad, start, end, job.steps_needed, **job.rows)
        decoding, head = Decoding(task.batch_size, options.width, task.capacity), self._head()
        source, pad_id = job.source["source"], self.replay.source.pad_value
        own = head.lexicon.own_tokens(source, pad_id, self.shortlist.own)
        lists = tf.concat([tf.zeros_like(own[:, :1]) + self.shortlist.common, own], axis=1)
        body = self.replay.without_head()[0].step(job.source, decoding)
        step = _Step(body, head, lists, own, options.width)
        found, *rest = search(step, step.empty_cache, task, time)
        return Outcome(found._replace(tokens=kernels.pick(lists, found.tokens)), *rest)


class _Step:
    """A `Step` from places in the lists to their logits. `body` ends before the model's head."""

    def __init__(
        self, body: Any, head: _Head, lists: tf.Tensor, own: tf.Tensor, width: int
    ) -> None:
        self._body, self._head, self._width = body, head, width
        self.can_narrow, self.can_cut, self.empty_cache = body.can_narrow, False, body.empty_cache
        kernel = tf.transpose(tf.gather(head.vectors, own), (0, 2, 1))  # [batch, width, own]
        self._all = self._held = lists, kernel, tf.gather(head.bias, own)[:, None]

    def narrow(self, sentences: tf.Tensor) -> None:
        self._body.narrow(sentences)
        self._held = tf.nest.map_structure(lambda x: tf.gather(x, sentences), self._all)

    def __call__(self, places: tf.Tensor, index: tf.Tensor, cache: Any) -> tuple[tf.Tensor, Any]:
        lists, kernel, bias = self._held
        tokens = kernels.pick(lists, tf.reshape(places, (-1, self._width)))
        hidden, cache = self._body(tf.reshape(tokens, [-1]), index, cache)
        by_sentence = tf.reshape(hidden, (-1, self._width, hidden.shape[1]))
        own = kernels.small_matmul(by_sentence, kernel, False) + bias
        common = kernels.affine(hidden, self._head.common, self._head.common_bias)
        return tf.concat([common, tf.reshape(own, (-1, own.shape[2]))], axis=1), cache
