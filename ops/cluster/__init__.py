"""Runs the engine's workers as Ray actors. It needs the `cluster` extra."""
