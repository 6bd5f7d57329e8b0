"""Lets Ray's scalers and encoders read categorical columns, on which most of them fail."""

from collections.abc import Callable

import pyarrow as pa
from ray.data.preprocessor import Preprocessor as RayPreprocessor
from ray.data.preprocessors import SimpleImputer

from ray_torchsource._ray.blocks.categories import is_categorical, without_categories
from ray_torchsource._ray.blocks.importing import with_categories

Transform = Callable[[pa.Table], pa.Table]


def is_built_into_ray(preprocessor: RayPreprocessor) -> bool:
    return type(preprocessor).__module__.startswith("ray.data.preprocessors.")


def on_plain_values(transform: Transform, preprocessor: RayPreprocessor) -> Transform:
    """Wraps the preprocessor's `transform`, which then gets the columns that it reads as ordinary ones."""
    read = set(preprocessor.get_input_columns())
    # An imputer only fills in nulls, so the categories still describe what it writes.
    rewritten = [] if isinstance(preprocessor, SimpleImputer) else preprocessor.get_output_columns()

    def wrapped(table: pa.Table) -> pa.Table:
        categoricals = {n: table[n] for n in table.column_names if n in read and is_categorical(table[n])}
        for name, column in categoricals.items():
            table = _replaced(table, name, without_categories(column))
        output = transform(table)
        for name, column in categoricals.items():
            is_kept = name in output.column_names and name not in rewritten
            if is_kept and output[name].type == column.type.value_type:
                output = _replaced(output, name, with_categories(output[name].combine_chunks(), column))
        return output

    return wrapped


def _replaced(table: pa.Table, name: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, column)
