"""Wires a server together."""
