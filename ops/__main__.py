"""The start of the `tenure` command, and of `python -m tenure.ops`."""

import gc


def main() -> None:
    # Imports and replay make objects by the million, and hardly any cycles. Looking for those took a fifth of the time.
    gc.set_threshold(100_000)
    from tenure.ops import cli

    gc.freeze()
    cli.main()


if __name__ == "__main__":
    main()
