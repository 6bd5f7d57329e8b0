"""What one loader remembers of the user's objects, for all the sources that it makes from them."""

from typing import Any

from ray_torchsource._core.checks import is_instance
from ray_torchsource._loader.carried import Carried
from ray_torchsource._loader.epochs import UsersEpochs
from ray_torchsource._loader.own_state import has_state
from ray_torchsource._loader.sampling import SamplerMemory


class Memory:
    """A loader makes a new source when its DataLoader has changed, and for a pass inside another."""

    def __init__(self) -> None:
        self.with_epochs: list[Any] = []
        self.epochs = UsersEpochs(())
        self._sampler: SamplerMemory | None = None
        self._stream: Carried | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"epochs": None}  # It knows the objects by their ids.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.epochs = UsersEpochs(self.with_epochs)
        self.epochs.take_note()

    def watch_epochs(self, targets: list[Any]) -> None:
        if list(map(id, targets)) != list(map(id, self.with_epochs)):
            self.with_epochs = targets
            self.epochs = UsersEpochs(targets)

    def of_sampler(self, sampler: Any, dataset: Any) -> SamplerMemory:
        if self._sampler is None or self._sampler.sampler is not sampler:
            self._sampler = SamplerMemory(sampler, dataset)
        return self._sampler

    def of_stream(self, stream: Any) -> Carried:
        if self._stream is None:
            # A Hugging Face stream's own state is that of an iterator, and loading one holds for good.
            is_stateful = has_state(stream) and not is_instance(stream, "datasets", "IterableDataset")
            self._stream = Carried(stream, stateful=[stream] if is_stateful else [])
        return self._stream
