"""Runs a model on its own kind of cache, one line of tokens at a time."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import Cache, CostHint, Rows, Shapes
from forerun.backends.pages import PagedCaches
from forerun.backends.prefixes import common_prefix
from forerun.errors import EngineError
from forerun.models.inputs import Attachment
from forerun.models.model import Model
from forerun.tree import Floats

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Line:
    attachment: Attachment | None
    tokens: list[int] = field(default_factory=list)  # that the state has read
    state: Any = None
    encoded: Any = None
    rope_deltas: Any = None  # Qwen's vision models keep this on the module, where another request would change it


class OwnCacheBackend(PagedCaches):
    """Pages only count against the budget, and nothing is shared. A tree costs a pass for each of its leaves.

    With `shapes` "roots" the state cannot be cut back, so going back means reading the whole text again.
    """

    def __init__(self, network: Any, model: Model, cost_hint: CostHint, pages: int, shapes: Shapes) -> None:
        super().__init__(pages, _core.PAGE_SLOTS, 0)
        self.vocab_size, self.context, self.cost_hint = model.vocab_size, model.context, cost_hint
        self._network, self._model, self.shapes = network, model, shapes
        parameters = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[0])
        self._trims_logits = "logits_to_keep" in parameters
        self._lines: WeakKeyDictionary[Cache, _Line] = WeakKeyDictionary()

    def open(self, tokens: Sequence[int], owner: str = "", attachment: Attachment | None = None) -> Cache:
        self._lines[cache := super().open(())] = _Line(attachment)
        return cache

    def reusable(self, tokens: Sequence[int], owner: str = "") -> int:
        return 0

    def forward(self, work: Sequence[Rows], wanted: NDArray[np.bool_] | None = None) -> list[Floats]:
        if not all(self.has_room(item.cache, len(item.tokens)) for item in work):
            raise EngineError("the cache is full: raise memory")
        trees = [([*c.pending_tokens, *tokens], [*c.pending_parents, *parents]) for c, tokens, parents, *_ in work]
        results = [self._run_tree(item, *tree) for item, tree in zip(work, trees, strict=True)]
        for item, tree in zip(work, trees, strict=True):
            item.cache.pending_tokens, item.cache.pending_parents = tree
        return results

    def close(self, cache: Cache) -> None:
        self._open.pop(cache, None)
        self._lines.pop(cache, None)

    def _share_full_pages(self, cache: Cache) -> None:
        pass

    def _run_tree(self, item: Rows, tokens: list[int], parents: list[int]) -> Floats:
        first, logits = len(tokens) - item.outputs, np.empty((item.outputs, self.vocab_size), np.float32)
        for leaf in sorted(set(range(len(tokens) - len(item.tokens), len(tokens))).difference(parents)):
            path = [leaf]
            while parents[path[-1]] >= 0:
                path.append(parents[path[-1]])
            # Nothing is computed until logits are wanted, so that a prompt is read whole, with its images.
            if wanted := [node - first for node in reversed(path) if node >= first]:
                text = [*item.cache.tokens, *(tokens[node] for node in reversed(path))]
                logits[wanted] = self._run_line(self._lines[item.cache], text, len(wanted))
        return logits

    @torch.inference_mode()
    def _run_line(self, line: _Line, text: list[int], outputs: int) -> Floats:
        """The logits at the text's last tokens."""
        read, line.tokens = line.tokens, []  # if this is interrupted, the state is not trusted
        kept, span = min(common_prefix(read, text), len(text) - outputs), line.attachment.span if line.attachment else 0
        if kept < max(1, span) or (kept < len(read) and self.shapes == "roots"):
            kept, line.state, line.rope_deltas = 0, self._empty_state(), None
        elif kept < len(read):
            line.state.crop(kept - len(read))
        rows = []
        while kept < len(text):
            # Many recurrent layers go on from a state only one token at a time.
            end = span if kept < span else kept + 1 if kept and self.shapes == "roots" else len(text)
            rows.append(self._call(line, text[kept:end], outputs, with_images=kept < span))
            kept = end
        line.tokens = text if line.state is not None else []
        return np.asarray(torch.cat(rows)[-outputs:].float().cpu().numpy())

    def _empty_state(self) -> Any:
        if self.shapes == "roots":
            return None
        # Made without the config, a cache keeps what a sliding window has left, and so can be cut back.
        if self._model.traits.has_encoder:
            return transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        return transformers.DynamicCache()

    def _call(self, line: _Line, tokens: list[int], outputs: int, with_images: bool) -> Any:
        network, ids = self._network, torch.tensor([tokens], device=self._network.device)
        arguments = {self._cache_name: line.state, **({"logits_to_keep": outputs} if self._trims_logits else {})}
        if self._model.traits.has_encoder:
            assert line.attachment
            if line.encoded is None:
                known = line.attachment.encoded.get(self._model)
                line.encoded = known or network.get_encoder()(**self._tensors(line.attachment))
            arguments |= {"decoder_input_ids": ids, "encoder_outputs": line.encoded}
        else:
            arguments |= {
                "input_ids": ids,
                **(self._tensors(line.attachment) if with_images and line.attachment else {}),
            }
        if shifts := hasattr(base := network.base_model, "rope_deltas"):
            base.rope_deltas = line.rope_deltas
        result = network(**arguments, use_cache=True, return_dict=True)
        line.rope_deltas = base.rope_deltas if shifts else None
        line.state = next(filter(lambda found: found is not None, map(result.get, CACHE_NAMES)), None)
        return result.logits[0, :, : self.vocab_size]

    def _tensors(self, attachment: Attachment) -> dict[str, Any]:
        def placed(value: Any) -> Any:
            if not isinstance(value, list | np.ndarray | torch.Tensor):
                return value
            tensor = torch.as_tensor(value, device=self._network.device)
            return tensor.to(self._network.dtype) if tensor.is_floating_point() else tensor

        return {name: placed(value) for name, value in attachment.inputs.items()}
