"""A model's graph becomes a cached step, and a probe checks that it is right."""
