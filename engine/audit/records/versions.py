"""The three version numbers that are not a single document's own, and when to raise each."""

# The tables and views. It is the revision of the newest migration, and a database with a later one is refused.
# Releases call it their format: format 1 is revision 0002, format 2 is 0003, and so on.
SCHEMA_VERSION = "0006"

# The bytes that a link hashes. Raise it when a fact gains a field, and go on hashing older links as they were written.
LINK_VERSION = 1

# What replay concludes from the log. Raise it when an old log could get other verdicts, so that they are rebuilt.
VERDICT_RULES_VERSION = 3
