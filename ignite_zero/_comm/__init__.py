"""Communication: how ranks agree on what to do next, and how bytes move between them."""
