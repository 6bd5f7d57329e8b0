"""A folder never mixes two models: the job's identity, set against the one that the folder has."""

from dataclasses import dataclass, field, replace
from functools import partial

from torch import nn

from ray_torchsource._core.seeding import RandomStream, in_turn
from ray_torchsource._jobs.settings import Job
from ray_torchsource._scoring.adapters import adapter_for
from ray_torchsource._scoring.quantizing import check_can_be_quantized
from ray_torchsource._scoring.scorer import Scorer
from ray_torchsource._scoring.weights import weights_digest
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.identity import Identity, of_function, of_model, of_settings
from ray_torchsource._store.identity.value import WEIGHTS

CALL = "call"
CALLED = "called"
DATA = "data"


@dataclass(frozen=True)
class ModelFacts:
    """What a job has to know of its model before it begins.

    Args:
        identity: Of the model and of how it is called. Empty if the rows stay in memory.
        weights: Their digest, which every worker's model must have too.
        version_1_weights: Their digest as a folder of version 1 has it. Taken only for such a folder.
        takes_mask, collates, sorts, generates: As for `Adapter`.
    """

    identity: Identity = field(default_factory=Identity)
    weights: str | None = None
    version_1_weights: str | None = None
    takes_mask: bool = False
    collates: bool = False
    sorts: bool = False
    generates: bool = False


def scorer_of(job: Job) -> Scorer:
    """Builds the model if a function was given, and calls nothing else of the user's."""
    assert job.batching is not None
    with in_turn(), RandomStream(0):  # Every worker gets the same weights from a factory that draws them.
        adapter = adapter_for(job.model, job.calling)
    # A batch of ours is split by cutting it, and one of the user's by collating its samples again.
    return Scorer(adapter, spares_batches=job.batching.collate_fn is None, settles_doubts=True)


def weights_in(identity: Identity) -> str:
    """The digest of the weights, which is a part of a model's identity."""
    return next(part.by_bytecode for part in identity.parts if part.name == WEIGHTS)


def facts_of(job: Job, scorer: Scorer, *, is_stored: bool, is_version_1: bool) -> ModelFacts:
    assert job.batching is not None
    adapter = scorer.adapter
    facts = ModelFacts(
        takes_mask=adapter.takes_mask(),
        collates=adapter.collates,
        sorts=adapter.sorts(),
        generates=adapter.generates(),
    )
    if job.calling.precision is not None:
        check_can_be_quantized(adapter)
    if not is_stored:
        return facts
    calling = job.calling
    model = scorer.identity()
    precision = [calling.autocast or None, calling.dtype]
    identity = (
        of_model(model)
        | of_settings(
            **{"the precision (autocast)": precision}, inputs=calling.inputs, keep=job.batching.keep
        )
        | of_function("collate_fn", job.batching.collate_fn, model=model)
        | of_function("postprocess", calling.postprocess, model=model)
        | of_function("the checkpoint's preprocessor", job.preprocessor)
    )
    if calling.call is not None:  # A folder that was made without one has no such part.
        identity |= of_function("call", calling.call, model=model)
    if calling.precision is not None:
        identity |= of_settings(precision=calling.precision)
    old_digest = weights_digest(model) if is_version_1 and isinstance(model, nn.Module) else None
    return replace(facts, identity=identity, weights=weights_in(identity), version_1_weights=old_digest)


class IdentityCheck:
    """Refuses a job whose identity is not the folder's, and else notes it in the folder's record."""

    def __init__(self, job: Job, folder: Folder) -> None:
        self._job = job
        self._folder = folder
        self._record = folder.record
        self._has_rows = folder.is_bound
        self._had_identity = bool(folder.record.identity)
        self._unseen: list[str] = []
        # From a scorer to its `ModelFacts`. It may go to another process, so it holds no data and no model.
        self.describe = partial(
            facts_of,
            replace(job, data=None, model=None),
            is_stored=folder.place is not None,
            is_version_1=folder.record.weights is not None,
        )

    def check_version(self) -> None:
        old, new = self._record.model_version, self._job.version
        if self._has_rows and None not in (old, new) and old != new:
            raise self._folder.refusal(
                f"holds the rows of version {old!r}, but this call has version {new!r}"
            )
        self._record.model_version = new or old

    def check_call(self, facts: ModelFacts) -> None:
        """The model, the user's functions and the options that shape a row."""
        has_other_weights = self._record.weights not in (None, facts.version_1_weights)
        if self._has_rows and self._job.version is None and has_other_weights:
            raise self._folder.refusal("was scored with other weights than this model has", self._fix())
        self._record.weights = None
        self._check(CALL, self._with_options(facts), is_binding=True)

    def note_called(self, scorer: Scorer | None) -> None:
        """A call may change the model, as it fills a lazy layer. The same object is still the same model."""
        if scorer is None:
            return
        identity = self._with_options(self.describe(scorer))
        if not (self._agrees(CALL, identity) or self._agrees(CALLED, identity)):
            self._record.identity[CALLED] = identity.to_json()

    def _agrees(self, name: str, identity: Identity) -> bool:
        stored = self._record.identity.get(name)
        return stored is not None and Identity.from_json(stored).difference(identity) is None

    def _with_options(self, facts: ModelFacts) -> Identity:
        options = self._job.options
        names = None if options.column_names is None else list(options.column_names)
        columns = of_settings(column_names=names, unpack=options.unpack, index_column=options.index_column)
        if self._job.expand is not None:  # A folder that was made without one has no such part.
            columns |= of_function("expand", self._job.expand)
        return facts.identity | columns

    def check_data(self, identity: Identity, *, has_digests: bool) -> None:
        """The dataset's transforms. An export has nothing but its samples, so its digests show those."""
        self._check(DATA, identity, is_binding=self._job.call == "predict" or not has_digests)

    def _check(self, name: str, identity: Identity, *, is_binding: bool) -> None:
        self._unseen += identity.unseen
        if self._has_rows and name in self._record.identity:
            difference = Identity.from_json(self._record.identity[name]).difference(identity)
            if difference is None or (name == CALL and self._agrees(CALLED, identity)):
                return
            if is_binding and self._job.version is None:
                raise self._folder.refusal(
                    f"was made in another way. This differs: {difference}", self._fix()
                )
        self._record.identity[name] = identity.to_json()
        if name == CALL:
            self._record.identity.pop(CALLED, None)

    def _fix(self) -> str:
        if self._job.call != "predict":
            return ""
        if (version := self._record.model_version) is not None:
            return f"If that changes no row, pass the folder's version={version!r}."
        return (
            'If that changes no row, pass version="v1": a folder without a version takes the first that it '
            "is given, and keeps its rows."
        )

    def check_adding_unseen(self) -> None:
        """Call it before rows are added beside finished ones, if no finished batch could be scored again."""
        job = self._job
        if self._unseen and self._had_identity and job.version is None and job.call == "predict":
            raise self._folder.refusal(
                f"may have been scored in another way: nothing shows whether {self._unseen[0]} is as it was, "
                "and no finished batch could be scored again",
                self._fix().replace("that changes no row", "it is"),
            )
