"""What a model's output means, and so what counts as a failure."""
