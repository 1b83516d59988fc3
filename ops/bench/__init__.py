"""Benchmarks. Each starts its own server in a scratch directory, with every guard and the log on."""

# The settings that `tenure bench` takes, and passes on to those servers.
SERVER_SETTINGS = (
    *("model", "revision", "dtype", "quantize", "speculate", "draft_model"),
    *("device", "kernels", "instruction_set", "threads", "page_size", "recheck_share"),
)
