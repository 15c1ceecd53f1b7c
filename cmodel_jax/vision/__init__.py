"""Images in, scenes out."""
