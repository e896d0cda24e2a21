"""A tiny random Whisper in the hub's format, written without transformers. It hears one second."""

import re

import numpy as np
from safetensors.numpy import save_file

from tests.pretrained.checkpoints import write_json

WIDTH, HIDDEN, MELS, POSITIONS = 16, 24, 10, 24
LETTERS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe"]
ADDED = [f"<|{name}|>" for name in (*SPECIAL, "notimestamps", "0.00", "0.02")]
END, START, EN, DE, FR, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS, *TIMESTAMPS = range(256, 266)
VOCAB, SPACE = 266, LETTERS.index("Ġ")

IDS = {"decoder_start_token_id": START} | {f"{x}_token_id": END for x in ("pad", "bos", "eos")}
CONFIG = {
    **{"vocab_size": VOCAB, "d_model": WIDTH, "num_mel_bins": MELS, "activation_function": "gelu"},
    **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": HIDDEN},
    **{"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": HIDDEN},
    **{"max_source_positions": 50, "max_target_positions": POSITIONS, "dropout": 0.0, **IDS},
}
GENERATION = {
    **IDS,
    "lang_to_id": {"<|en|>": EN, "<|de|>": DE, "<|fr|>": FR},
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "is_multilingual": True,
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "begin_suppress_tokens": [SPACE, END],
    # All but printable ASCII, so that the texts can be read.
    "suppress_tokens": [x for x in range(94, VOCAB) if x not in (SPACE, END, *TIMESTAMPS)],
    "max_length": POSITIONS,
}


def write(folder, tensors=None, generation=None, **changes):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", {"model_type": "whisper", **CONFIG, **changes})
    write_json(folder / "generation_config.json", GENERATION | (generation or {}))
    write_json(folder / "preprocessor_config.json", {"chunk_length": 1, "feature_size": MELS})
    write_json(folder / "tokenizer.json", _tokenizer())
    save_file(tensors or random_tensors(), folder / "model.safetensors", {"format": "pt"})
    return folder


def _tokenizer():
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "added_tokens": [
            {"id": token, "content": content, "special": token not in TIMESTAMPS, **flags}
            for token, content in enumerate(ADDED, END)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {x: at for at, x in enumerate(LETTERS)}, "merges": []},
    }


def random_tensors():
    parts = {"encoder.conv1": (WIDTH, MELS, 3), "encoder.conv2": (WIDTH, WIDTH, 3)}
    for side, kinds in {"encoder": ["self"], "decoder": ["self", "encoder"]}.items():
        block = {"fc1": (HIDDEN, WIDTH), "fc2": (WIDTH, HIDDEN), "final_layer_norm": (WIDTH,)}
        for kind in kinds:
            block[f"{kind}_attn_layer_norm"] = (WIDTH,)
            block |= {f"{kind}_attn.{p}_proj": (WIDTH, WIDTH) for p in ("q", "k", "v", "out")}
        parts |= {f"{side}.layers.0.{name}": shape for name, shape in block.items()}
        parts[f"{side}.layer_norm"] = (WIDTH,)
    shapes = {f"{name}.bias": shape[:1] for name, shape in parts.items() if "k_proj" not in name}
    parts["encoder.embed_positions"] = (50, WIDTH)
    parts["decoder.embed_positions"] = (POSITIONS, WIDTH)
    parts["decoder.embed_tokens"] = (VOCAB, WIDTH)
    shapes |= {f"{name}.weight": shape for name, shape in parts.items()}
    rng = np.random.default_rng(3)  # With this one, the tests' sounds get different languages.

    def drawn(name, shape):
        # With one scale for all, the model would write the same token whatever it hears.
        scale = 0.05 if re.search("bias|norm|fc2|encoder.embed", name) else 0.4
        return rng.normal(name.endswith("norm.weight"), scale, shape).astype("float32")

    return {f"model.{name}": drawn(name, shape) for name, shape in shapes.items()}
