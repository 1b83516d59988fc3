"""Checks what a Tenure server has signed, against keys that you pinned. It trusts nothing else.

Read the modules in this order. The first three follow open standards, and know nothing of Tenure.

    merkle        RFC 6962's tree, and its two kinds of proof
    notes         signed notes, verifier keys and cosignatures (c2sp.org/signed-note and /tlog-cosignature)
    checkpoints   a tree's head, and who vouches for it (c2sp.org/tlog-checkpoint and /tlog-proof)
    entries       what the log says of a response, and the tree of one tenant's entries
    leaves        what a leaf of the log's tree commits to
    excerpts      the proof that some entries are all of a tenant's for a period
    findings      what a response's entries show

These check what a tenant has saved.

    files         reads a file in whatever encoding it was saved
    signatures    signatures on JSON, and the vouchers between keys
    documents     the fields of a receipt and of a statement
    canonical     the form of a body that its digest is taken of
    transcripts   a saved request and response, against a receipt
    reports       the keys that a check trusts, and what it reports
    receipts, statements, notices

These follow a server.

    breaches      the proofs of a fork and of a removed entry
    memory        the state folder
    remote        HTTP
    watching      one look at the log's checkpoint
    opening       every leaf, for one tenant

`arguments` and `command` are the command line.

The modules import each other by relative names, because Tenure ships these same files as `tenure.verify`.
"""
