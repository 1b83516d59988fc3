"""Anthropic's wire protocol."""
