"""The generative process and its components."""
