"""What a tenant can hold and check for itself: receipts for its responses, and statements about a period.

A `binder` takes digests of a request and its response, and they are logged as `bindings`. `issuing` makes the
`documents` from the log, and `case` finds the receipt of a response that is to be reproduced. What checks them is in
`tenure.verify`.
"""
