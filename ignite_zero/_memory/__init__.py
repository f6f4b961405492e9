"""Memory: buffers on device, host and disk, their budgets, and what is evicted when room is short."""
