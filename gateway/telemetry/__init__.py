"""Traces and metrics. They hold ids and counts, never content (A5)."""
