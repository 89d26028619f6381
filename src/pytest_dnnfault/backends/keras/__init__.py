"""Keras 3 support, on TensorFlow."""
