"""Runs a server as a process: its ports, its signals and what it prints."""
