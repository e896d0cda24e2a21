"""What only translation needs: steps on a request's way, and training for them."""
