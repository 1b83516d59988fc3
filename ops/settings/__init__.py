"""The settings of a server or a command."""

from tenure.ops.settings.fields import STORAGE, BadSettings, Settings, flag

__all__ = ["STORAGE", "BadSettings", "Settings", "flag"]
