"""PyTorch support."""
