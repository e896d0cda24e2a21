"""The sequence-to-sequence model and its presets."""

__all__: list[str] = []
