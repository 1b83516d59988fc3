"""The log's Merkle tree, as it is stored, grown and opened (A12). `tenure.verify` defines every hash in it."""
