"""Sends a process's logs, metrics and traces to where the operator wants them."""
