"""Checks what a Tenure server has signed, against keys that you pinned. It trusts nothing else.

Read the modules in this order. The first three follow open standards, and know nothing of Tenure.

    merkle        RFC 6962's tree, and its two kinds of proof
    notes         signed notes, verifier keys and cosignatures (c2sp.org/signed-note and /tlog-cosignature)
    checkpoints   a tree's head, and who vouches for it (c2sp.org/tlog-checkpoint and /tlog-proof)
    entries       what the log says of a response, and the tree of one tenant's entries
    leaves        what a leaf of the log's tree commits to
    excerpts      the proof that some entries are all of a tenant's for a period

The modules import each other by relative names, because Tenure ships these same files as `tenure.verify`.
"""
