"""Runs a model on transformers' KV cache or recurrent state, one chain of tokens at a time."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers

from forerun import _core
from forerun.backends.base import WHOLE_PASS, Cache, CostHint, PassResult, PassSpec, Rows, Shapes
from forerun.backends.state.caches import PagedCaches
from forerun.backends.state.layer_state import LayerState
from forerun.backends.state.prefixes import common_prefix
from forerun.models.inputs import Attachment
from forerun.models.model import Model
from forerun.tree import Floats

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Sequence:
    attachment: Attachment | None
    tokens: list[int] = field(default_factory=list)  # that the state holds
    state: Any = None
    encoded: Any = None
    rope_deltas: Any = None  # Qwen's vision models keep this on the module, where another request would change it


class _Sequences(LayerState):
    """The model's own cache for each sequence. It is put right at the next pass, so a fork starts with none."""

    shares_pages = False

    def __init__(self) -> None:
        self._sequences: WeakKeyDictionary[Cache, _Sequence] = WeakKeyDictionary()

    def __getitem__(self, cache: Cache) -> _Sequence:
        return self._sequences[cache]

    def commit(self, cache: Cache, path: Sequence[int]) -> None:
        pass

    def fork(self, source: Cache, fork: Cache) -> None:
        self._sequences[fork] = _Sequence(fork.attachment)

    def resumable(self, prefix: Cache) -> int:
        return 0

    def free(self, cache: Cache) -> None:
        self._sequences.pop(cache, None)


class OwnCacheBackend(PagedCaches):
    """Pages only count against the budget, and nothing is shared. A tree costs a pass for each of its leaves.

    With `shapes` "roots" the state cannot be cut back, so going back means prefilling the whole text again.
    """

    def __init__(
        self, network: Any, model: Model, cost_hint: CostHint, pages: int, fixed_pages: int, shapes: Shapes
    ) -> None:
        self._sequences = _Sequences()
        super().__init__(pages, _core.PAGE_SLOTS, 0, [self._sequences], fixed_pages)
        self.vocab_size = model.vocab_size
        self.context = model.context
        self.cost_hint = cost_hint
        self.shapes = shapes
        self.network = network
        self._model = model
        parameters = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[0])
        self._trims_logits = "logits_to_keep" in parameters

    def forward(self, work: Sequence[Rows], spec: PassSpec = WHOLE_PASS) -> list[PassResult]:
        self.begin_pass(work)
        results = [PassResult(self._run_tree(item)) for item in work]
        for item in work:
            self.add_pending(item)
        return results

    def _run_tree(self, item: Rows) -> Floats:
        tokens = [*item.cache.pending_tokens, *item.tokens]
        parents = [*item.cache.pending_parents, *item.parents]
        first = len(tokens) - item.outputs
        logits = np.empty((item.outputs, self.vocab_size), np.float32)
        for leaf in sorted(set(range(len(tokens) - len(item.tokens), len(tokens))).difference(parents)):
            path = [leaf]
            while parents[path[-1]] >= 0:
                path.append(parents[path[-1]])
            # Nothing is computed until logits are wanted, so that a prompt is prefilled whole, with its images.
            wanted = [node - first for node in reversed(path) if node >= first]
            if wanted:
                text = [*item.cache.tokens, *(tokens[node] for node in reversed(path))]
                logits[wanted] = self._run_text(self._sequences[item.cache], text, len(wanted))
        return logits

    @torch.inference_mode()
    def _run_text(self, sequence: _Sequence, text: list[int], outputs: int) -> Floats:
        """The logits at the text's last tokens. Cuts the sequence's state back to the text, and then extends it."""
        cached = sequence.tokens
        sequence.tokens = []  # if this is interrupted, the state is not trusted
        done = min(common_prefix(cached, text), len(text) - outputs)
        span = sequence.attachment.span if sequence.attachment else 0
        can_crop = self.shapes != "roots"
        if done < max(1, span) or (done < len(cached) and not can_crop):
            done = 0
            sequence.state = self._empty_state()
            sequence.rope_deltas = None
        elif done < len(cached):
            sequence.state.crop(done - len(cached))
        rows = []
        while done < len(text):
            if done < span:
                end = span
            elif done > 0 and not can_crop:  # many recurrent layers go on from a state only one token at a time
                end = done + 1
            else:
                end = len(text)
            rows.append(self._call(sequence, text[done:end], outputs, with_images=done < span))
            done = end
        sequence.tokens = text if sequence.state is not None else []
        return np.asarray(torch.cat(rows)[-outputs:].float().cpu().numpy())

    def _empty_state(self) -> Any:
        if self.shapes == "roots":
            return None
        # Made without the config, a cache keeps what a sliding window has left, and so can be cut back.
        if self._model.traits.has_encoder:
            return transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        return transformers.DynamicCache()

    def _call(self, sequence: _Sequence, tokens: list[int], outputs: int, with_images: bool) -> Any:
        network = self.network
        ids = torch.tensor([tokens], device=self.network.device)
        arguments = {self._cache_name: sequence.state}
        if self._trims_logits:
            arguments["logits_to_keep"] = outputs
        if self._model.traits.has_encoder:
            assert sequence.attachment
            if sequence.encoded is None:
                known = sequence.attachment.encoded.get(self._model)
                sequence.encoded = known or network.get_encoder()(**self._tensors(sequence.attachment))
            arguments |= {"decoder_input_ids": ids, "encoder_outputs": sequence.encoded}
        else:
            arguments["input_ids"] = ids
            if with_images and sequence.attachment:
                arguments |= self._tensors(sequence.attachment)
        base = network.base_model
        has_rope_deltas = hasattr(base, "rope_deltas")
        if has_rope_deltas:
            base.rope_deltas = sequence.rope_deltas
        result = network(**arguments, use_cache=True, return_dict=True)
        sequence.rope_deltas = base.rope_deltas if has_rope_deltas else None
        states = (result.get(name) for name in CACHE_NAMES)
        sequence.state = next((state for state in states if state is not None), None)
        return result.logits[0, :, : self.vocab_size]

    def _tensors(self, attachment: Attachment) -> dict[str, Any]:
        def on_device(value: Any) -> Any:
            if not isinstance(value, list | np.ndarray | torch.Tensor):
                return value
            tensor = torch.as_tensor(value, device=self.network.device)
            return tensor.to(self.network.dtype) if tensor.is_floating_point() else tensor

        return {name: on_device(value) for name, value in attachment.inputs.items()}
