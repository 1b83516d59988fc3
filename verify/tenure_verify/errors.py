"""The errors that a check raises."""


class Refused(Exception):
    """Something does not verify. The message is a sentence that says what, and why."""


class OtherRequest(Refused):
    """A saved request is not the one that the receipt binds."""


class OtherResponse(Refused):
    """A saved response is not the one that the receipt binds."""


class BadSignature(Exception):
    """The message is a clause, such as "it was altered after it was signed", for the caller to give a subject."""
