"""Forerun's loop as the decoding method of transformers' `generate`."""

import inspect
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
import transformers

from forerun.backends.torch.own_cache import CACHE_NAMES
from forerun.engine.decoder import Decoder, make_decoders
from forerun.engine.extras import Extras
from forerun.engine.store import ModelStore
from forerun.errors import ForerunError
from forerun.models.inputs import Attachment, ModelInput
from forerun.models.model import Live
from forerun.recipes.catalogue import NAMED
from forerun.sampling.options import Sampling
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import NodeByNode

_PLAIN_ARGUMENTS = {*CACHE_NAMES, "attention_mask", "position_ids", "logits_to_keep", "use_cache", "encoder_outputs"}
_IMAGE_ARGUMENTS = ("pixel_", "image_", "mm_", "token_type_ids")
_PADDING_SHARE = 0.005  # one tokenizer's models differ by this much in the size of their heads
_MODES = ("greedy_search", "sample", "assisted_generation", "beam_search", "beam_sample")

log = logging.getLogger("forerun")


class _ModelState:
    """What has been learned of a model's costs and drafters, from one call to the next."""

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self.setup: object = None
        self.decoder: Decoder | None = None

    def decoder_for(self, model: Any, draft: Any) -> Decoder:
        setup = model.device, model.dtype, model.config.get_text_config(decoder=True).vocab_size, draft
        if self.decoder is None or setup != self.setup:
            drafting = Live(draft) if isinstance(draft, torch.nn.Module) else draft
            # A strong reference from here would keep the caller's model alive for good.
            models = ModelStore(Live(weakref.proxy(model)), draft=drafting, threads=torch.get_num_threads())
            (self.decoder,) = make_decoders(models, [NAMED["auto"]])
            self.setup = setup
            if models.drafts and abs(models.draft_model.vocab_size / models.model.vocab_size - 1) > _PADDING_SHARE:
                log.warning("The draft model has another vocabulary, which only forerun.Engine can bridge")
        return self.decoder


_states: weakref.WeakKeyDictionary[Any, _ModelState] = weakref.WeakKeyDictionary()


class _AsTransformers(NodeByNode):
    """Calls the processors, the random generator, the criteria and the streamer once a token, as `generate` would."""

    guarantee = "same-tokens"

    def __init__(self, sequences: torch.Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.sequences = sequences
        self.done = False
        self._processors = processors
        self._criteria = criteria
        self._samples = config.do_sample
        self._streamer = streamer
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        raw = torch.tensor(logits[None], device=self.sequences.device)
        scores = self._processors(self.sequences, raw)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        token = torch.multinomial(scores.softmax(-1), 1)[0] if self._samples else scores.argmax(-1)
        self.sequences = torch.cat([self.sequences, token[None]], dim=1)
        self.done = bool(self._criteria(self.sequences, self.scores).all())
        if self._streamer is not None:
            self._streamer.put(token.cpu())
        return int(token)

    def verify(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> Iterator[int]:
        for token in super().verify(tree, logits, sampler):
            yield token
            if self.done:
                return


def transformers_generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: torch.Tensor | None = None,
    draft: Any = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=forerun.transformers_generate)`.

    `draft` is a name, a folder or a loaded model. By default it is `assistant_model`, or the model's small sibling.
    """
    # `generate` accepts these two, and gives the streamer the prompt, but passes neither on to a custom method.
    frame = inspect.currentframe()
    callers = frame.f_back.f_locals if frame and frame.f_back else {}
    streamer = model_kwargs.pop("streamer", callers.get("streamer"))
    config = generation_config
    draft = callers.get("assistant_model") if draft is None else draft
    mode = config.get_generation_mode().value
    if mode not in _MODES:
        raise ForerunError(f"{mode} is not supported: leave custom_generate out")
    state = _states.setdefault(model, _ModelState())
    reason = _why_no_speculation(model, input_ids, inputs_tensor, config, model_kwargs)
    if not reason and state.busy.acquire(blocking=False):
        try:
            decoder = state.decoder_for(model, draft)
            if config.max_length <= decoder.context:
                verifier = _AsTransformers(input_ids, logits_processor, stopping_criteria, config, streamer)
                _decode(decoder, verifier, _model_input(decoder, input_ids, inputs_tensor, model_kwargs), config)
                if streamer is not None:
                    streamer.end()
                return _output(model, verifier) if config.return_dict_in_generate else verifier.sequences
            reason = "a length past the model's context"
        finally:
            state.busy.release()
    log.warning("Generating without speculation, because of %s", reason or "another call on the same model")
    if (config.num_beams or 1) > 1:
        return model._beam_search(input_ids, logits_processor, stopping_criteria, config, **model_kwargs)
    return model._sample(input_ids, logits_processor, stopping_criteria, config, streamer=streamer, **model_kwargs)


def _why_no_speculation(
    model: Any, input_ids: torch.Tensor, main_input: Any, config: Any, arguments: Mapping[str, Any]
) -> str | None:
    given = {name: value for name, value in arguments.items() if value is not None}
    takes_images = hasattr(model.config, "vision_config") and not model.config.is_encoder_decoder
    others = [
        name for name in given.keys() - _PLAIN_ARGUMENTS if not (takes_images and name.startswith(_IMAGE_ARGUMENTS))
    ]
    mask = given.get("attention_mask")
    positions = given.get("position_ids")
    has_usual_positions = (
        positions is None or positions.ndim > 2 or positions[0].tolist() == list(range(input_ids.shape[1]))
    )
    # With encoder_outputs alone, generate makes up an input of negative ids.
    is_made_up = main_input is not None and not main_input.is_floating_point() and main_input.min() < 0
    reasons = {
        "several sequences or beams": len(input_ids) > 1,
        "attentions or hidden states in the output": config.output_attentions or config.output_hidden_states,
        "padding or positions of the caller's": not has_usual_positions or (mask is not None and not mask.all()),
        "a cache of the caller's": any(getattr(given.get(name), "_is_user_defined", False) for name in CACHE_NAMES),
        "encoder outputs without their input": is_made_up,
        "training mode": model.training,
        f"the argument {min(others, default='')}": others,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _model_input(decoder: Decoder, ids: torch.Tensor, main_input: Any, arguments: Mapping[str, Any]) -> ModelInput:
    tokens = ids[0].tolist()
    model = decoder.models.model
    if model.traits.has_encoder:
        takes_sound = main_input.is_floating_point()
        inputs = {"input_features" if takes_sound else "input_ids": main_input}
        text = () if takes_sound else main_input[0].tolist()
        return ModelInput(tokens, Attachment(inputs, text, encoded={model: arguments["encoder_outputs"]}))
    images = {name: value for name, value in arguments.items() if name not in _PLAIN_ARGUMENTS and value is not None}
    return ModelInput(tokens, Attachment(images, span=len(tokens)) if images else None)


def _decode(decoder: Decoder, verifier: _AsTransformers, model_input: ModelInput, config: Any) -> None:
    """The sampling options only guide the drafters: the verifier chooses the tokens and the end."""
    penalty = min(100, max(0.01, config.repetition_penalty or 1))  # the range that `Sampling` takes
    sampling = Sampling(
        temperature=0, max_tokens=config.max_length - len(model_input.tokens), repetition_penalty=penalty
    )
    usual_verifier = decoder.loop.verifier
    decoder.loop.verifier = verifier
    try:
        with closing(decoder.stream(decoder.request(model_input, sampling, Extras(ignore_end=True)))) as chunks:
            for count, _ in enumerate(chunks, len(model_input.tokens) + 1):
                if verifier.done and count == verifier.sequences.shape[1]:
                    break
    finally:
        decoder.loop.verifier = usual_verifier


def _output(model: Any, verifier: _AsTransformers) -> Any:
    outputs = transformers.generation
    kind = (
        outputs.GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else outputs.GenerateDecoderOnlyOutput
    )
    return kind(sequences=verifier.sequences, scores=verifier.scores, logits=verifier.logits)
