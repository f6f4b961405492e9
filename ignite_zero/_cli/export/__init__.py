"""``ignite-zero export``: the weights of a model from any checkpoint, as plain files."""
