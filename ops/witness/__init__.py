"""A small witness (c2sp.org/tlog-witness), which a customer or an auditor can run."""
