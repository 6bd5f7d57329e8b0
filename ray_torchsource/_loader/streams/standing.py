"""What a rank knows of where a stream's readers stand, on all ranks that it has heard from."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_torchsource._loader.own_state import from_stored, stored
from ray_torchsource._loader.state import Place, Saved
from ray_torchsource._loader.streams.base import Start
from ray_torchsource._loader.streams.marks import Marks, Resume
from ray_torchsource._loader.streams.reports import Reports

ByReader = dict[tuple[int, int], Any]  # By rank and worker.


class Standing:
    """For one epoch. One rank's serves all, so it holds every reader's."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.marks = Marks()
        self.fields: ByReader = {}  # How each reader's share begins.
        self.carried: ByReader = {}  # What each reader's stream had carried over when the epoch began.
        self.carried_on: ByReader = {}  # And what it carries into the next, once the reader has ended.
        self.epoch_is_new = False  # No reader has begun it.
        self.is_in_place = False  # The readers have `carried` already.

    def at(self, place: Place) -> "Standing":
        """As it was at `place`. Later marks are of a pass that is over."""
        found = Standing(place.epoch)
        if place.epoch != self.epoch:
            found.carried = dict(self.carried_on)
            found.epoch_is_new = found.is_in_place = True
            return found
        found.carried = dict(self.carried)
        found.epoch_is_new = self.epoch_is_new
        found.is_in_place = self.is_in_place and not place.begun
        if place.begun:
            found.marks = self.marks.up_to(place.position)
            found.fields = self.fields
        return found

    def continued(self, starts: Mapping[int, Sequence[Start]], reports: Reports) -> "Standing":
        """For the pass that the readers have now begun."""
        going = Standing(self.epoch)
        going.marks = self.marks
        going.carried_on = reports.carried
        going.is_in_place = True
        for rank, workers in starts.items():
            for worker, start in enumerate(workers):
                going.fields[rank, worker] = start.fields
                going.carried[rank, worker] = start.carried
        return going

    def resumes(self, rank: int, workers: int, *, are_copies: bool) -> dict[int, Resume]:
        """By worker, for those that need any."""
        found = {worker: self.resume_of(rank, worker, are_copies=are_copies) for worker in range(workers)}
        if self.is_in_place:
            found = {worker: resume._replace(carried=None, is_own=True) for worker, resume in found.items()}
        return {worker: resume for worker, resume in found.items() if resume != Resume()}

    def resume_of(self, rank: int, worker: int, *, are_copies: bool) -> Resume:
        """A rank that the state has not heard from goes by the same worker of another."""
        other = next((heard for heard, number in (*self.carried, *self.fields) if number == worker), rank)
        fields = self.fields.get((rank, worker), self.fields.get((other, worker)) if are_copies else None)
        carried = self.carried.get((rank, worker), self.carried.get((other, worker))) or None
        is_own = carried is None or are_copies or (rank, worker) in self.carried
        return Resume(fields, *self.marks.of(rank, worker), carried, is_own)

    def as_fields(self, place: Place) -> dict[str, Any]:
        carried = {reader: values for reader, values in self.carried.items() if values}
        fields: dict[str, Any] = self.marks.as_fields(place.position) if place.begun else {}
        if self.fields or carried:
            fields["readers"] = stored({"fields": self.fields, "carried": carried})
        return fields

    @classmethod
    def from_fields(cls, saved: Saved) -> "Standing":
        standing = cls(saved.place.epoch)
        standing.marks = Marks.from_fields(saved.fields if saved.verify else {**saved.fields, "checks": ""})
        standing.epoch_is_new = not saved.place.begun
        if saved.fields.get("readers"):
            readers = from_stored(saved.fields["readers"])
            standing.fields = readers["fields"] if saved.verify else {}
            standing.carried = readers["carried"]
        return standing
