"""What sequences keep in memory: cache groups, their pools, the prefix cache, transfers, and the record of it all."""
