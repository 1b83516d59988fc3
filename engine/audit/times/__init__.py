"""The log's time: the clock, periods, and times as people type them."""
