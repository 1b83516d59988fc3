"""`python -m tenure.ops` is the `tenure` command."""

from tenure.ops.cli import main

main()
