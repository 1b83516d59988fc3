"""The one error that a check raises."""


class Refused(Exception):
    """Something does not verify. The message is a sentence that says what, and why."""
