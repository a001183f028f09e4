"""Lets any number of callers and threads share one loop. Whoever is waiting takes the next step for all."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager

from forerun.backends.composed.backend import ComposedTarget
from forerun.drafting.base import Drafter, NoDraft
from forerun.engine.extras import Extras
from forerun.engine.loaded import LoadedModels
from forerun.engine.loop import Loop
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Output
from forerun.errors import ForerunError
from forerun.models.inputs import Reading
from forerun.models.reader import Prompt, Reader
from forerun.recipes.build import build
from forerun.recipes.recipe import Recipe
from forerun.sampling.options import Sampling
from forerun.verifying.base import Verifier

log = logging.getLogger("forerun")


class Decoder:
    def __init__(
        self,
        models: LoadedModels,
        name: str,
        drafter: Drafter,
        verifier: Verifier,
        composed: ComposedTarget | None = None,
    ) -> None:
        self.models = models
        self.name = name
        target, self.context = models.target, models.context
        if composed:
            target = composed.start(models.model.vocab_size)
            if target.context < (models.asked_context or 0):
                raise ForerunError(
                    f"this composed target has room for a context of {target.context}: raise memory or lower context"
                )
            self.context = min(self.context, target.context)
        self.loop = Loop(target, drafter, verifier, models.clock, models.total_nodes)
        if models.loader.accelerator:
            from forerun.engine.resident.steps import resident_steps

            self.loop.resident = resident_steps(target, drafter, verifier, models.clock)
        self._reader = Reader(models.model)
        self._stepping = threading.Lock()
        self._stepped = threading.Condition()

    def forget(self) -> None:
        """Drops what earlier requests left in the caches."""
        self.models.forget()
        self.loop.backend.forget()

    def between_steps(self, action: Callable[[], None]) -> None:
        while not self._try(action):
            with self._stepped:
                self._stepped.wait_for(lambda: not self._stepping.locked())

    def request(self, prompt: Prompt | Reading, sampling: Sampling | None, extras: Extras | None = None) -> Request:
        if not isinstance(sampling, Sampling | None):
            raise ForerunError(f"sampling must be a forerun.Sampling, not {sampling!r:.60}")
        models, guarantee = self.models, self.loop.verifier.guarantee
        reading = self._reader.read(prompt, self.context)
        is_chat = isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping)
        return Request(
            models.model, self.context, reading, is_chat, sampling or Sampling(), guarantee, extras or Extras()
        )

    def complete(self, requests: Sequence[Request]) -> list[Output]:
        outputs = []
        with self._running(requests):
            for request in requests:
                self._wait(lambda request=request: request.finished)  # type: ignore[misc]
                if request.error:
                    raise request.error
                assert request.output
                outputs.append(request.output)
        return outputs

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        request.streamed = True
        with self._running([request]):
            while True:
                self._wait(lambda: request.finished or bool(request.unread))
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
            for request in requests:
                self.loop.add(request)
            yield
        finally:
            for request in requests:
                request.cancelled = True
            self._try(self.loop.settle)  # if a step is under way, it frees them instead

    def _wait(self, ready: Callable[[], bool]) -> None:
        def step() -> None:
            if not ready():
                self.loop.step()

        while not ready():
            if not self._try(step):
                with self._stepped:
                    self._stepped.wait_for(lambda: ready() or not self._stepping.locked())

    def _try(self, action: Callable[[], None]) -> bool:
        taken: list[bool] = []
        try:
            # One call into C takes the lock and records it, so that Ctrl-C cannot fall between the two.
            taken.extend(map(self._stepping.acquire, [False]))
            if taken[0]:
                action()
        finally:
            if taken and taken[0]:
                self._stepping.release()
                with self._stepped:
                    self._stepped.notify_all()
        return taken[0]


def make_decoders(models: LoadedModels, recipes: Sequence[Recipe]) -> list[Decoder]:
    """Every drafter is built first: mistakes show before the target loads, and its cache gets the memory left."""
    built = [build(recipe, models) for recipe in recipes]
    if len(built) == 1 and built[0].verifier.guarantee == "lossy":  # a comparison flags each of its rows
        log.warning("The recipe %s is lossy: its answers are not the model's own", recipes[0].name)
    if models.given.name is not None and not models.given.used:
        names = " or ".join(recipe.name for recipe in recipes)
        log.warning("%s is not used: the recipe %s takes no such draft", models.given.name, names)
    if models.target.shapes == "roots" and any(not isinstance(parts.drafter, NoDraft) for parts in built):
        log.warning("%s has a state that cannot be taken back, so it runs without speculation", models.model.name)
        built = [parts._replace(drafter=NoDraft()) for parts in built]
    return [Decoder(models, recipe.name, *parts) for recipe, parts in zip(recipes, built, strict=True)]


def warm_up(decoders: Sequence[Decoder]) -> None:
    """Touches the memory that later passes use."""
    for decoder in decoders:
        decoder.complete([decoder.request([0], Sampling(max_tokens=3, seed=0))])
