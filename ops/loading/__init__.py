"""Loads models and sizes their pools, for a server, a worker or a plan."""
