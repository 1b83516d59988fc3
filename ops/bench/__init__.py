"""Benchmarks. Each starts its own server in a scratch directory, with every guard and the log on."""
