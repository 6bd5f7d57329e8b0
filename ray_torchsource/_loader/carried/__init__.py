"""What a sampler or a stream carries from one pass to the next, so that a resumed run can begin with it.

    class Buckets:
        def __iter__(self):
            self.rng.shuffle(self.batches)   # The generator and the list are now others than at the start.

A new process builds such an object as it was before epoch 0. `slots` finds its generators, counters and
lists, and `Carried` notes which of them a pass changes, and gives their values for a state to hold.
"""

from ray_torchsource._loader.carried.slots import Value, Values, plain
from ray_torchsource._loader.carried.turns import Carried, Turn

__all__ = ["Carried", "Turn", "Value", "Values", "plain"]
