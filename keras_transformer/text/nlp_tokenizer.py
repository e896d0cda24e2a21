from typing import Any


def as_tokenizer(tokenizer: Any) -> Any:
    return tokenizer
