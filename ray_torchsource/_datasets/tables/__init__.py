"""Tables: frames, and files of CSV, TSV or JSON Lines. `tokenize` reads its files with the same code.

From bytes to rows: `formats` goes by a file's name, `text` gives its lines, and `header`, `delimited` and
`json_text` parse them. `text_file` gathers the rows in chunks, `cell_types` and `json_types` find each
column's type, and `scanning` does that for all files of a table.

`dataset` is the dataset of rows. Its blocks come from `frames` if they are in memory, and else from
`file_blocks`. `paths` opens a path or a pattern, and `listed` reads one column for keys or stamps.
"""

from ray_torchsource._datasets.tables.scanning import read_table

__all__ = ["read_table"]
