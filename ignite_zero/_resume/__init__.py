"""The place of an engine in its run: saving it, stopping at a signal, and getting back to it in a new process.

A *traversal* is one ``iter(data)`` with the batches that it gives. It is usually an epoch, but not if ``run`` was given
an ``epoch_length``.

======================  =============================================================================================
The engine              ``position`` follows it, ``saved_position`` is what is saved, and ``load`` puts that back.
Its handlers            ``repeated_events``, ``results``, ``metric_sums``, ``metric_names``, ``small_state``
Unstepped gradients     ``open_window``, ``plain_gradients``, ``references``
Its data                ``traversal`` follows it, ``traversal_record`` is what is saved, and ``seek`` goes back there.
                        ``data_objects`` finds samplers and the like; ``batches`` is the engine's iterator.
Data that has changed   ``data_identity``, ``changed_data``
A loader's workers      ``loader_start``, ``workers``, ``worker_generators``
Signals                 ``preemption``, ``signal_handlers``
======================  =============================================================================================
"""
