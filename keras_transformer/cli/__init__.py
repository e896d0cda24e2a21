"""The `keras-transformer` command: parse, call the API, print."""
