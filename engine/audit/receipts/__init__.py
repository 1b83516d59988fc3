"""What a tenant can hold and check for itself: receipts for its responses, and statements about a period.

A `binder` takes digests of a request and its response, in their `canonical` form, and they are logged as `bindings`.
`issuing` makes the `documents` from the log, `bodies` checks saved bodies against a receipt, and `case` finds the
receipt of a response that is to be reproduced. Only `issuing` and `case` need the database.
"""
