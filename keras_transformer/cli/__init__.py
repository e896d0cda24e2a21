"""The `keras-transformer` command: parse, call the API, print."""

__all__: list[str] = []
