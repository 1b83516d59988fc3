"""Requests, pages, scheduling, transfer, workers and models."""
