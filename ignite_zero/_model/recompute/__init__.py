"""``recompute``: activation checkpointing that needs no edit of the model.

Note [Activations are a cache]: every call of a block records what is needed to run it again. The tensors that autograd
saves in the call can then be dropped at any moment before backward reaches them, and are computed again when it does.
``recompute=True`` drops them as the call returns. Under ``"auto"`` they stay until the memory pool needs their room, so
a longer batch or a second model changes the number of recomputed blocks within the same step.
"""
