"""Models applied to images."""
