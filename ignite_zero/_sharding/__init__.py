"""Sharding: chunks of weights and gradients, and the schedule by which the ranks gather and reduce them."""
