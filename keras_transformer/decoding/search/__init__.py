"""Beam search and sampling. They know no model, only a step from tokens to logits."""
