"""Tenure: a multi-tenant LLM server that logs every KV page."""

__version__ = "0.1.0"
