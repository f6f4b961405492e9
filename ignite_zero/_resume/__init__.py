"""The place of an engine in its run: saving it, stopping at a signal, and getting back to it in a new process."""
