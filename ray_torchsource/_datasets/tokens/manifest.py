"""PREFIX.tokenize.json: which shards the tokenize command has finished, and from what."""

import json
from dataclasses import asdict, dataclass, field

from ray_torchsource._datasets.files.file import File

SUFFIX = ".tokenize.json"
VERSION = 1


@dataclass(frozen=True)
class ShardRecord:
    documents: int
    tokens: int
    text_digest: str


@dataclass
class Manifest:
    tokenizer: str
    tokenizer_digest: str
    token_bytes: int
    shard_size: int
    complete: bool = False
    shards: list[ShardRecord] = field(default_factory=list)

    @classmethod
    def load(cls, file: File) -> "Manifest":
        try:
            fields = json.loads(file.read())
            version = fields.pop("version")
            if version <= VERSION:
                return cls(**{**fields, "shards": [ShardRecord(**shard) for shard in fields["shards"]]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{file} is damaged ({error!r}). Tokenise again, to a new prefix.") from error
        raise ValueError(
            f"{file} has version {version}, but this release reads up to {VERSION}. Upgrade ray-torchsource."
        )

    def encoded(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=1).encode()


def shard_path(prefix: str, number: int) -> str:
    return f"{prefix}_{number:05d}.ds"
