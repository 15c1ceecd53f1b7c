"""What the scale-invariant and star methods share: their scenes, starts and training."""
