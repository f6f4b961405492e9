"""``Checkpoint`` and its savers: when to save, which files to keep, and how a run resumes.

=====================  ================================================================================================
Public classes         ``handler``, ``model_checkpoint``, ``sharded_saver``
When to save           ``delay``
One save               ``save`` has its four phases, and ``saving_rank`` names the rank that decides.
Which files to keep    ``history`` remembers them, by the rules in ``retention``, ``last_good`` and ``groups``.
Writing                ``writers`` is the interface of ``whole_writer`` and ``shard_writer``.
=====================  ================================================================================================
"""
