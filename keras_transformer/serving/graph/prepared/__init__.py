"""Weights in the form that is quickest to use, worked out from the stored ones at loading."""
