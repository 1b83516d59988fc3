"""The same workers in other processes. Whatever starts those is no concern of this package."""
