"""A loader's seed: the one that was passed, that of a state, rank 0's, or one drawn as a DataLoader draws."""

import os
from typing import Any

import torch

from ray_torchsource._core.permutation import mix
from ray_torchsource._loader.orders import layers
from ray_torchsource._loader.source import Options

# JSON's readers keep 53 bits.
_BITS = 53
# A generator that nobody has seeded starts from a random number of 53 bits or more.
_LARGEST_OF_USERS = 2**32


class Seed:
    """`value` is None until it is settled."""

    def __init__(self, loader: Any, options: Options) -> None:
        self._loader = loader
        self._options = options
        self.value = options.seed
        self._is_settled = False

    def own(self, *, is_cut_off: bool, is_compared: bool, advance: bool) -> int:
        """This rank's. `is_cut_off` says that there are other ranks, and no way to learn rank 0's seed.

        With `is_compared`, such ranks can still find out whether their seeds are equal.
        Like a DataLoader, it draws once in every epoch, so that a resumed loop's own draws stay level.
        """
        if self._options.seed is not None:
            return self._options.seed
        if self._is_settled and self.value is not None:
            return self.value
        if is_cut_off and self.value is not None:
            return self.value
        if is_cut_off:  # Rank 0's state must still serve them all.
            users = self._users() if is_compared else None
            return int(os.environ.get("PL_GLOBAL_SEED", 0)) if users is None else users
        generator = self._generator()
        if self._options.evaluates:  # The same after a restart, however many steps came before.
            drawn = mix(generator.initial_seed()) >> 64 - _BITS
        else:
            if not advance:
                generator = torch.Generator(generator.device).set_state(generator.get_state())
            drawn = int(torch.randint(2**_BITS, (), generator=generator, device=generator.device))
        if self.value is None:
            self.value = drawn
        return self.value

    def settle(self, seed: int | None) -> None:
        """Takes a framework's seed in place of drawing one. Unlike `seed=`, it gives way to a state's."""
        self.value = seed
        self._is_settled = seed is not None

    def check_without_group(self) -> None:
        """Refuses to ignore the user's seed, which may be another on each rank."""
        if self.value is None and (users := self._users()) is not None:
            raise ValueError(
                f"torch's seed is {users} on this rank, but without a process group nothing shows that "
                "the other ranks have the same, and they must all shuffle alike. Pass the same seed= to "
                "setup_dataloader on every rank, or call torch.distributed.init_process_group first."
            )

    def _users(self) -> int | None:
        """What the user has seeded torch with, where that should decide the order."""
        if self._options.evaluates or "PL_GLOBAL_SEED" in os.environ:
            return None
        seed = self._generator().initial_seed()
        return seed if seed < _LARGEST_OF_USERS else None

    def _generator(self) -> torch.Generator:
        owned = (getattr(layer, "generator", None) for layer in layers(self._loader))
        return next((each for each in owned if isinstance(each, torch.Generator)), torch.default_generator)
