"""Checkpoints, and the forward passes that run them."""
