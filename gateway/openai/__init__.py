"""OpenAI's wire protocol."""
