"""What only speech needs: WAV files, as a step on a request's way."""
