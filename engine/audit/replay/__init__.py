"""Follows every slot through the log, and gives each response its verdict (A7)."""
