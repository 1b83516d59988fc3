"""The audit log. Other code uses it through these modules, and need not read the rest:

    writing     a process's own chain
    control     recording admin actions, and reading them back
    switch      the kill switch
    questions   forensic questions
    custody     checkpoints, copies, archiving and expiry
    receipts/   what a tenant can hold and check
    records/    the types of all that is stored or signed. The engine's core uses only these

`errors`, `times` and `files` are plain helpers for both sides. The other folders are private, and each imports only
from those before it: log, archive, evidence, replay, queries, and then retention and export.
"""
