"""Texts as unit vectors: by spelling, which needs nothing, or by meaning, which needs a model."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from covey.protocol import CoveyError
from covey.protocol.extras import needs

Vectors = NDArray[np.float32]
Embedder = Callable[[Sequence[str]], Vectors]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_CACHED_TEXTS = 8_192

STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about all an and any anyone anything are as at be been by can could did do does for
        from give had has have he her hers him his how i in into is it its list me my of on one or
        our s she show someone something tell that the their them there these they this those to
        us was we were what when where which who whom whose why will with would you your""",
    )
)


class ModelUnavailable(CoveyError):
    """The embedding model could not be loaded."""


def spelling(texts: Sequence[str]) -> Vectors:
    """Hashed beginnings and consonants of words: "write" is near "wrote", but not "author"."""
    vectors = np.zeros((len(texts), 2048), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        for word in set(re.findall(r"\w+", text.casefold())) - STOP_WORDS:
            consonants = word[0] + re.sub(r"[aeiou]|(.)(?=\1)", "", word[1:])
            for feature in (word[:4], f"#{consonants[:3]}"):
                vector[crc32(feature.encode()) % len(vector)] += 1
    return _unit(vectors)


class SentenceModel:
    """Embeds texts by meaning, with a mean-pooled ONNX sentence model.

    Args:
        model: A folder or a Hugging Face repository with tokenizer.json and onnx/model.onnx.

    Raises:
        ModelUnavailable: The model could not be loaded.
    """

    def __init__(self, model: str = DEFAULT_MODEL) -> None:
        with needs("embeddings"):
            from huggingface_hub import hf_hub_download
            from onnxruntime import InferenceSession, SessionOptions
            from tokenizers import Padding, Tokenizer, Truncation

        def find(file: str) -> str:
            return str(Path(model, file)) if Path(model).is_dir() else hf_hub_download(model, file)

        options = SessionOptions()
        options.intra_op_num_threads = 1  # replicas share the cores
        try:
            tokenizer = Tokenizer.from_file(find("tokenizer.json"))
            self._session = InferenceSession(find("onnx/model.onnx"), options)
        except Exception as error:  # all three libraries raise bare exceptions
            raise ModelUnavailable(
                f"Could not load the embedding model {model!r}: {error}. Name a folder or a "
                "Hugging Face repository that holds tokenizer.json and onnx/model.onnx."
            ) from error
        tokenizer.truncation, tokenizer.padding = Truncation(max_length=256), Padding()
        self._tokenizer = tokenizer.compile()

    def __call__(self, texts: Sequence[str]) -> Vectors:
        return np.concatenate([self._batch(texts[i : i + 64]) for i in range(0, len(texts), 64)])

    def _batch(self, texts: Sequence[str]) -> Vectors:
        encodings = self._tokenizer.encode_batch(list(texts))
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        wanted = {each.name: inputs[each.name] for each in self._session.get_inputs()}
        tokens = self._session.run(None, wanted)[0]
        return _unit((tokens * mask[..., None]).sum(axis=1, dtype=np.float32))


class Cached:
    """Remembers the vectors of recent texts. A text's vector never changes, so none goes stale."""

    def __init__(self, embed: Embedder) -> None:
        self._embed = embed
        self._vectors: dict[str, Vectors] = {}

    def __call__(self, texts: Sequence[str]) -> Vectors:
        if len(self._vectors) > _CACHED_TEXTS:
            self._vectors.clear()
        if missing := sorted(set(texts) - self._vectors.keys(), key=len):
            self._vectors.update(zip(missing, self._embed(missing), strict=True))
        return np.array([self._vectors[text] for text in texts])


def _unit(vectors: Vectors) -> Vectors:
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return vectors
