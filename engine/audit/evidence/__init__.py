"""Whether the log can be believed: signatures, checkpoints and verification (A6)."""
