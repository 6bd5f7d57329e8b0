"""A job's identity: all that decides a row, besides its sample.

    identity = of_model(model) | of_function("postprocess", postprocess) | of_settings(keep=["label"])
    Identity.from_json(record).difference(identity)    # None, or a phrase such as "the model's weights"

`parts` has those functions, and `walk` digests whatever they reach. It asks `state` what a call changes,
`variables` what a function names, `kinds`, `libraries` and `preprocessors` what an object is, and
`bytecode`, `tensors` and `graphs` for digests.
"""

from ray_torchsource._store.identity.parts import of_dataset, of_function, of_model, of_settings
from ray_torchsource._store.identity.value import Identity

__all__ = ["Identity", "of_dataset", "of_function", "of_model", "of_settings"]
