"""The sequence-to-sequence model and its presets."""
