"""The models that this project ships."""
