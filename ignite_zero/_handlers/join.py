"""``ZeroJoin``: the handler for ranks whose data, or whose reasons to stop, differ."""

from ignite.engine import Engine
from torch import nn

from ignite_zero._engine.extension import sync_of


class ZeroJoin:
    """Lets an engine run on uneven data, and makes it stop on all ranks at once.

    - An evaluator runs all of its batches on each rank, if there are any, and then serves the other ranks until they
      have finished too. Metrics are exact, without padding.
    - A trainer's epoch ends on all ranks when the first runs out, with one warning. An engine counts as a trainer
      once an iteration has produced gradients for the model or stepped an optimizer.
    - ``terminate()``, ``terminate_epoch()`` or ``interrupt()`` on one rank takes effect on all, at the same iteration.

    Attach it on every rank, and run the engine on every rank. ``ZeroUpdate`` includes it.

    Args:
        model: the model that the engine calls. Its ``process_group`` and ``timeout`` apply. For a model that is not
            sharded, the ranks of the world are joined.

    Examples:
        .. code-block:: python

            evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
            ZeroJoin(model).attach(evaluator)
            evaluator.run(batches[rank::world_size])
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"ZeroJoin needs the model, a torch.nn.Module, and got {type(model).__name__}.")
        self.model = model

    def attach(self, engine: Engine) -> None:
        """Join the ranks in every run of ``engine``. The order in which handlers are attached does not matter."""
        sync_of(engine).models[id(self.model)] = self.model
