"""Tenants' LoRA adapters, by name. The engine knows an adapter only by its owner and its digest.

`store` keeps them in the database, `bases` finds the model that one belongs to, `registering` adds and removes them,
and `catalog` is a running gateway's copy of their names.
"""
