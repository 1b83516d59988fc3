"""The launch test behind `tenure check`. It judges a deployment by its output, never by status alone."""
