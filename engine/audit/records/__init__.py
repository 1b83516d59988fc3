"""What is stored and signed, as plain types and pure functions. Nothing here needs SQL, a file or a clock."""
