"""Memory: buffers on device, host and disk, their budgets, and what gives way when room is short."""
