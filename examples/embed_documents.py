"""Cuts each text file of a folder into chunks, and embeds those with MiniLM. Each chunk gets a row.

python examples/embed_documents.py DOCUMENTS OUT
"""

import sys

from sentence_transformers import SentenceTransformer

import ray_torchsource as rts

WORDS = 100  # Few enough for the 256 tokens that MiniLM reads.


def minilm():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


def chunks(document):
    words = document["data"].decode("utf-8-sig").split()
    for start in range(0, len(words), WORDS):
        yield {"text": " ".join(words[start : start + WORDS])}


if __name__ == "__main__":
    documents = rts.Files(sys.argv[1])
    result = rts.predict(minilm, documents, sys.argv[2], expand=chunks, keep="text")
    print(result.to_pandas()[["key", "chunk", "predictions"]])
