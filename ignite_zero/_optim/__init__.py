"""The optimizer: runs the user's own on this rank's shards."""
