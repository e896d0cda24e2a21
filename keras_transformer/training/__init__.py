"""A whole training run: recipe, run folder, checkpoints and logs."""
