"""Replays the 2026 incident, with broken parts in place of the guards. Nothing that serves may import this."""
