"""From a WAV file's bytes to samples. The same lines run on NumPy and in an export's graph."""
