"""Runs a worker's ranks as processes of one host."""
