"""The single file, the sharded folder, and exported weights."""
