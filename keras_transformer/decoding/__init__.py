"""Search, and the cached step that it runs on."""
