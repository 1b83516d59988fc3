"""`tenure reproduce`: runs a request again, alone and in fresh pools, and compares that with what was served.

It works from a receipt, whether the log issues that or a tenant brings it. `reading` checks the receipt and the bodies,
`rerun` computes the response, `comparing` judges it, and `results` puts what was found into words.
"""
