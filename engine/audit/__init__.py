"""The audit log. It imports nothing else from the engine, so it shares no beliefs with it."""
