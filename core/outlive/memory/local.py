"""An embedder and a reranker that run in this process."""

import importlib
import importlib.util
import os
import threading
from typing import Any

from outlive.base.extras import needs_extra

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_TOKENS, _CHARACTERS_PER_TOKEN = 512, 8  # what the default reranker reads; twice that of English

_loading = threading.Lock()


class LocalEmbedder:
    """An embedder that runs in this process, for `Ledger(embed=LocalEmbedder())`.

    It needs the `embed` extra. The model is downloaded from Hugging Face and loaded on first use.

    Args:
        model: Any model that fastembed knows. The default, `Xenova/all-MiniLM-L6-v2`, is small (90
            MB) and English.
        options: Passed to `fastembed.TextEmbedding`: `cache_dir`, `threads`, or
            `specific_model_path` for a model in a folder of your own.
    """

    def __init__(self, model: str = DEFAULT_MODEL, **options: Any) -> None:
        with needs_extra("embed"):
            importlib.import_module("fastembed")
        self.model = model
        self._options = options
        self._loaded: Any = None

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in self._load().passage_embed(texts)]

    def embed_query(self, text: str) -> list[float]:
        (vector,) = self._load().query_embed(text)
        return list(vector.tolist())

    def _load(self) -> Any:
        with _loading:
            if self._loaded is None:
                from fastembed import TextEmbedding
                from fastembed.common.model_description import ModelSource, PoolingType

                known = {model["model"] for model in TextEmbedding.list_supported_models()}
                if self.model == DEFAULT_MODEL and self.model not in known:
                    TextEmbedding.add_custom_model(
                        DEFAULT_MODEL,
                        pooling=PoolingType.MEAN,
                        normalization=True,
                        sources=ModelSource(hf=DEFAULT_MODEL),
                        dim=384,
                    )
                self._loaded = TextEmbedding(self.model, **self._options)
            return self._loaded


class LocalReranker:
    """A reranker that runs in this process, for `Ledger(rerank=LocalReranker())`.

    It needs the `rerank` extra, which installs sentence-transformers and PyTorch. On Linux that
    takes several gigabytes, unless you install PyTorch's CPU build first. The model is downloaded
    and loaded on first use.

    Args:
        model: A cross-encoder on Hugging Face, or a folder that holds one. The default,
            `cross-encoder/ms-marco-MiniLM-L6-v2`, is small (90 MB) and English.
        options: Passed to `sentence_transformers.CrossEncoder`: `cache_folder`, `device`,
            `max_length` or `backend`. The query and each text are cut to 8 characters for each
            token of `max_length`, which is 512 by default.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_RERANKER, **options: Any) -> None:
        with needs_extra("rerank"):
            # Importing it takes seconds, which a process that recalls nothing need not spend.
            if importlib.util.find_spec("sentence_transformers") is None:
                importlib.import_module("sentence_transformers")
        self.model = os.fspath(model)
        self._options = options
        self._loaded: Any = None
        self._turn = threading.Lock()  # its tokenizer has state

    def __call__(self, query: str, texts: list[str]) -> list[float]:
        with self._turn:
            if self._loaded is None:
                from sentence_transformers import CrossEncoder

                self._loaded = CrossEncoder(self.model, **self._options)
            # A tokenizer pairs all the pieces that it cuts off: 2 GB for two texts of 20,000 words.
            most = _CHARACTERS_PER_TOKEN * (self._options.get("max_length") or _TOKENS)
            pairs = [(query[:most], text[:most]) for text in texts]
            # Texts are sorted by length, so small batches hold little padding.
            return list(self._loaded.predict(pairs, batch_size=8, show_progress_bar=False).tolist())
