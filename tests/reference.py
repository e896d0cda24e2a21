"""The formulas in NumPy, written from the papers and sharing no code with the package."""

import math

import numpy as np

from tests.support import numpy


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(labels, logits, smoothing=0.0):
    vocab = logits.shape[-1]
    wanted = np.eye(vocab)[labels] * (1 - smoothing) + smoothing / vocab
    return -(wanted * log_softmax(logits.astype("float64"))).sum(-1)


def sinusoid(position, feature, width):
    angle = position / 10_000 ** (2 * (feature // 2) / width)
    return math.cos(angle) if feature % 2 else math.sin(angle)


def sinusoids(length, width):
    return np.array([[sinusoid(p, f, width) for f in range(width)] for p in range(length)])


def rotary(x, base):
    """Each pair of features as a complex number, turned by its position."""
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.outer(np.arange(x.shape[1]), base ** (-np.arange(half) / half)))
    turned = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([turned.real, turned.imag], -1)


def t5_bucket(offset, buckets, max_distance, bidirectional):
    first = 0
    if bidirectional:
        buckets //= 2
        first = buckets if offset > 0 else 0
    distance, exact = abs(offset) if bidirectional else max(-offset, 0), buckets // 2
    if distance < exact:
        return first + distance
    # In whole numbers, so that no rounding decides a boundary.
    wide = buckets - exact
    reached = (k for k in range(wide) if distance**wide * exact**k >= max_distance**k * exact**wide)
    return first + exact + max(reached)


def dense(layer, x):
    return x @ numpy(layer.kernel) + (numpy(layer.bias) if layer.use_bias else 0)


def attention(layer, query, value, key=None, visible=True, bias=0.0):
    """Head by head. `visible` and `bias` broadcast to [batch, heads, queries, keys]."""
    heads, groups = layer.num_heads, layer.num_key_value_heads or layer.num_heads
    queries = np.split(dense(layer.query_dense, query), heads, -1)
    keys = np.split(dense(layer.key_dense, value if key is None else key), groups, -1)
    values = np.split(dense(layer.value_dense, value), groups, -1)
    shape = (len(query), heads, query.shape[1], value.shape[1])
    offsets = np.broadcast_to(np.where(visible, bias, -np.inf), shape)
    mixed, weights = [], []
    for head, q in enumerate(queries):
        k, v = keys[head * groups // heads], values[head * groups // heads]
        if layer.qk_norm:
            q, k = rms(q, layer.query_norm), rms(k, layer.key_norm)
        if layer.rotary_base:
            q, k = rotary(q, layer.rotary_base), rotary(k, layer.rotary_base)
        scores = q @ k.swapaxes(1, 2) * (layer.scale or 1 / math.sqrt(q.shape[-1]))
        weights.append(np.exp(log_softmax(scores + offsets[:, head])))
        mixed.append(weights[-1] @ v)
    gate = 1 / (1 + np.exp(-dense(layer.gate_dense, query))) if layer.use_gate else 1
    return dense(layer.output_dense, np.concatenate(mixed, -1) * gate), np.stack(weights, 1)


def rms(x, norm):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * numpy(norm.scale)


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def silu(x):
    return x / (1 + np.exp(-x))


def feed_forward(layer, x):
    gates = {"swiglu": silu, "geglu": gelu, "geglu_tanh": gelu_tanh, "reglu": relu}
    hidden = dense(layer.inner_dense, x)
    if layer.activation in gates:
        return dense(
            layer.output_dense, gates[layer.activation](dense(layer.gate_dense, x)) * hidden
        )
    plain = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh}
    return dense(layer.output_dense, plain[layer.activation](hidden))


def normalize(block, norm, x):
    gain, *shift = norm.get_weights()
    if block.normalization == "layer":
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + block.norm_epsilon) * gain + sum(shift)


def block(layer, x, visible, memory=None, memory_visible=True, bias=0.0):
    def around(residual, sublayer, x):
        if layer.norm_first:
            return x + sublayer(normalize(layer, residual.norm, x))
        return normalize(layer, residual.norm, x + sublayer(x))

    def attend_self(x):
        return attention(layer.self_attention, x, x, visible=visible, bias=bias)[0]

    def attend_memory(x):
        return attention(layer.cross_attention, x, memory, visible=memory_visible)[0]

    x = around(layer.self_attention_residual, attend_self, x)
    if memory is not None:
        x = around(layer.cross_attention_residual, attend_memory, x)
    return around(layer.feed_forward_residual, lambda x: feed_forward(layer.feed_forward, x), x)
