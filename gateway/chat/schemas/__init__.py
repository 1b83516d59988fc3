"""Narrows a client's JSON Schema to one that llguidance can enforce. Whatever fits the result fits the original.

`reading` turns the schema into the shapes of `shapes`, `solving` multiplies out their unions and negations, and
`narrowing` writes what is left as a plain schema, with the help of `scalars` and `containers`. `patterns` parses
with `regex`, and rewrites with `automaton` whatever needs more than llguidance has. A pattern that only llguidance can
parse goes through `rust_regex`.

`branching`, `lexing` and `forcing` then check the `definitions` against llguidance's `limits`, so that a schema which
would fail in mid-stream, or stall the model thread, is refused before any output.
"""
