"""`make docs` runs this, to write docs/reference.md from the code."""

from tests.docs import reference

reference.PAGE.write_text(reference.render())
