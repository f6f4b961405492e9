"""``Checkpoint`` and its savers: when to save, which files to keep, and how a run resumes."""
