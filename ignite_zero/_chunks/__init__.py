"""Chunks: shards of weights and gradients, and when the ranks gather and reduce them."""
