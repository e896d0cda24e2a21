"""From users' files to batches of token ids."""

__all__: list[str] = []
