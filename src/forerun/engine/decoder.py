"""Lets any number of callers and threads share one loop. Whoever is waiting takes the next step for all."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from forerun.backends.composed.backend import ComposedTarget
from forerun.drafting.base import Drafter, NoDraft
from forerun.engine.extras import Extras
from forerun.engine.loop import Loop
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Output
from forerun.engine.step_lock import StepLock
from forerun.engine.store import ModelStore
from forerun.engine.stream import Stream
from forerun.errors import ForerunError
from forerun.models.input_processor import InputProcessor, Prompt
from forerun.models.inputs import ModelInput
from forerun.recipes.build import build
from forerun.recipes.recipe import Recipe
from forerun.sampling.options import Sampling
from forerun.verifying.base import Verifier

log = logging.getLogger("forerun")


class Decoder:
    """One recipe on one model store: it makes requests of prompts, and steps the loop for whoever waits on them."""

    def __init__(
        self,
        models: ModelStore,
        name: str,
        drafter: Drafter,
        verifier: Verifier,
        composed: ComposedTarget | None = None,
    ) -> None:
        self.models = models
        self.name = name
        target = models.load_target()
        self.context = models.context
        if composed:
            target = composed.start(models.model.vocab_size)
            if target.context < (models.asked_context or 0):
                raise ForerunError(
                    f"this composed target has room for a context of {target.context}: raise memory or lower context"
                )
            self.context = min(self.context, target.context)
        allotment = models.memory.allotment
        assert allotment
        self.loop = Loop(target, drafter, verifier, models.clock, allotment.nodes, allotment.table_bytes)
        if models.loader.accelerator:
            from forerun.engine.cuda_graph.steps import cuda_graph_step

            self.loop.device_step = cuda_graph_step(target, drafter, verifier, models.clock)
        self._input_processor = InputProcessor(models.model)
        self._step_lock = StepLock(partial(_cancel_blocking_calls, self.loop))
        self._closed = False

    def forget(self) -> None:
        """Empties the prefix caches."""
        self.models.forget()
        self.loop.backend.forget()

    def between_steps(self, action: Callable[[], None]) -> None:
        """Waits until no step is under way, and runs `action` before the next one starts."""
        while not self._step_lock.try_run(action):
            self._step_lock.wait(lambda: False)

    def request(self, prompt: Prompt | ModelInput, sampling: Sampling | None, extras: Extras | None = None) -> Request:
        """Raises ForerunError for a bad prompt or options. Nothing runs before `complete` or `stream`."""
        if not isinstance(sampling, Sampling | None):
            raise ForerunError(f"sampling must be a forerun.Sampling, not {sampling!r:.60}")
        guarantee = self.loop.verifier.guarantee
        model_input = self._input_processor.read(prompt, self.context)
        is_chat = isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping)
        return Request(
            self.models.model, self.context, model_input, is_chat, sampling or Sampling(), guarantee, extras or Extras()
        )

    def complete(self, requests: Sequence[Request]) -> list[Output]:
        """Steps the loop until all have finished. If one fails, its error is raised and the rest are cancelled."""
        outputs = []
        with self._running(requests):
            for request in requests:
                self._wait(lambda request=request: request.finished)  # type: ignore[misc]
                if request.error:
                    raise request.error
                assert request.output
                outputs.append(request.output)
                request.unread.clear()  # a batch keeps every request until its last one ends
        return outputs

    def stream(self, request: Request) -> Stream:
        request.streamed = True
        return Stream(request, self._chunks(request))

    def close(self) -> None:
        """Ends every request with an error, as it will any that comes later."""
        self._closed = True
        self.between_steps(self._end_requests)

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        with self._running([request]):
            while True:
                self._wait(lambda: request.finished or bool(request.unread))
                if request.cancelled:
                    return
                if not request.unread:
                    assert request.error
                    raise request.error
                chunk = request.unread.popleft()
                yield chunk
                if chunk.output:
                    return

    @contextmanager
    def _running(self, requests: Sequence[Request]) -> Iterator[None]:
        try:
            self.loop.add(*requests)
            yield
        finally:
            for request in requests:
                request.cancelled = True
            self._step_lock.try_run(self.loop.settle)  # if a step is under way, it frees them instead

    def _wait(self, ready: Callable[[], bool]) -> None:
        """Takes steps, or waits for another thread's, until `ready` holds."""

        def step() -> None:
            if self._closed:
                self._end_requests()
            elif not ready():
                self.loop.step()

        while not ready():
            if not self._step_lock.try_run(step):
                self._step_lock.wait(ready)

    def _end_requests(self) -> None:
        for request in self.loop.run_queue.queue.requests():
            if not request.finished:
                request.error = closed_error()
        self.loop.settle()


def closed_error() -> ForerunError:
    return ForerunError("the engine is closed: make a new one")


def _cancel_blocking_calls(loop: Loop) -> None:
    """In a forked child, the threads that were waiting for them are gone. A stream can be read on there."""
    for request in loop.run_queue.queue.requests():
        if not request.streamed:
            request.cancelled = True


def make_decoders(models: ModelStore, recipes: Sequence[Recipe]) -> list[Decoder]:
    """Every drafter is built first: mistakes show before the target loads, and its KV cache gets what is left."""
    built = [build(recipe, models) for recipe in recipes]
    if len(built) == 1 and built[0].verifier.guarantee == "lossy":  # a comparison flags each of its rows
        log.warning("The recipe %s is lossy: its answers are not the model's own", recipes[0].name)
    if models.named_draft.name is not None and not models.named_draft.used:
        names = " or ".join(recipe.name for recipe in recipes)
        log.warning("%s is not used: the recipe %s takes no such draft", models.named_draft.name, names)
    if models.load_target().shapes == "roots" and any(not isinstance(parts.drafter, NoDraft) for parts in built):
        log.warning("%s has a state that cannot be taken back, so it runs without speculation", models.model.name)
        built = [parts._replace(drafter=NoDraft()) for parts in built]
    return [Decoder(models, recipe.name, *parts) for recipe, parts in zip(recipes, built, strict=True)]


def warm_up(decoders: Sequence[Decoder]) -> None:
    """Touches the memory that later passes use."""
    for decoder in decoders:
        decoder.models.model.tokenizer.warm_up()
        decoder.complete([decoder.request([0], Sampling(max_tokens=3, seed=0))])
