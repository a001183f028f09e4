"""Puts a back end's caches through random use, and compares their logits with those of a fresh chain."""

import random
import sys
from contextlib import contextmanager, suppress

from engines import open_models

from forerun.backends.base import PassSpec, Rows, View, chain_rows

LONGEST = 420


def backend_of(folder, pages, idle_pages=None):
    return open_models(folder, weights="q8", threads=1).loader.start(pages, pages if idle_pages is None else idle_pages)


@contextmanager
def interrupted(places, line):
    """Raises KeyboardInterrupt at this line of those that run in the files with one of `places` in their path."""

    def trace(frame, event, argument):
        nonlocal line
        if not any(place in frame.f_code.co_filename for place in places):
            return None
        if (line := line - 1) == 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)


class Walk:
    """Texts mostly follow one long text, so that they share prefixes of every length."""

    def __init__(self, backend, reference, seed, interrupts=False):
        self.backend, self.rng, self.interrupts = backend, random.Random(seed), interrupts
        self.reference = reference
        self.usual = self.rng.choices(range(256), k=2 * LONGEST)
        self.live, self.closed = [], []
        self.resumed = self.checked = 0

    def run(self, steps):
        actions = [self.open, self.close, self.fork, self.prefill, self.decode, self.draft]
        for _ in range(steps):
            action = self.rng.choices(actions, [3, len(self.live), 1, 4, 6, 2])[0] if self.live else self.open
            cache = self.rng.choice(self.live) if self.live else None
            is_interrupted = self.interrupts and self.rng.random() < 0.4
            with interrupted(["backends/state", "native/backend"] * is_interrupted, int(2 ** self.rng.uniform(0, 10))):
                action(cache)
            for cache in self.live:
                if cache.pending_tokens or cache.scratch_forks or len(cache.pages) > -(-len(cache.tokens) // 32):
                    self.backend.commit(cache, [])  # as the loop does after an abandoned step
        for cache in self.live:
            self.backend.close(cache)

    def following(self, length, count):
        tokens = self.usual[length : length + count]
        if self.rng.random() < 0.2:
            tokens[self.rng.randrange(count)] = self.rng.randrange(256)
        return tokens

    def open(self, _):
        text = self.rng.choice([self.usual, *self.closed[-4:], *(cache.tokens for cache in self.live)])
        text = text[: self.rng.choice([LONGEST, self.rng.randrange(LONGEST)])]
        cache = self.backend.open(text)
        assert cache.tokens == text[: len(cache.tokens)]
        self.live.append(cache)
        self.resumed += len(cache.tokens) > 64
        self.decode(cache)

    def close(self, cache):
        self.closed.append(list(cache.tokens))
        self.live.remove(cache)
        try:
            self.backend.close(cache)
        finally:
            self.backend.close(cache)

    def fork(self, cache):
        self.live += filter(None, [self.backend.fork(cache)])

    def prefill(self, cache):
        tokens = self.following(len(cache.tokens), self.rng.choice([3, 20, 70, 168]))
        if len(cache.tokens) < LONGEST and self.backend.reserve(cache, len(tokens)):
            expected = [*cache.tokens, *tokens]
            self.backend.forward([chain_rows(cache, tokens)])
            is_whole = self.rng.random() < 0.8
            self.backend.commit(cache, tokens if is_whole else tokens[: self.rng.randrange(len(tokens))])
            assert cache.tokens == (expected if is_whole else expected[: len(cache.tokens)])

    def decode(self, cache):
        """A chain that needs no logits, and a tree that grows from its end over a few passes."""
        rng = self.rng
        tokens = self.following(len(cache.tokens), rng.choice([1, 1, 1, 2, 15]))
        root = len(tokens) - 1
        parents = list(range(-1, root))
        paths = {root: tuple(tokens)}
        for _ in range(rng.randint(1, 3)):
            first = len(cache.pending_tokens)
            for _ in range(rng.randint(bool(first), 5)):
                parent = rng.choice(list(paths))
                tokens += self.following(len(cache.tokens) + len(paths[parent]), 1) if rng.random() < 0.5 else [9]
                parents.append(parent)
                paths[len(tokens) - 1] = (*paths[parent], tokens[-1])
            if not self.backend.reserve(cache, len(tokens) - first):
                return
            outputs = range(max(first, root), len(tokens))
            ((logits, _),) = self.backend.forward([Rows(cache, tokens[first:], parents[first:], len(outputs))])
        node = rng.choice(outputs)
        self.check(logits[outputs.index(node)], [*cache.tokens, *paths[node]])
        self.backend.commit(cache, rng.choice(list(paths.values())))

    def draft(self, cache):
        """A view that saves nothing gives the model's own bits, and no view may leave a trace."""
        scratch = self.backend.fork(cache, scratch=True)
        lossy = [View(frozenset([0, 3])), View(exit=1), View(window=8), View(window=40, quantised_kv=True)]
        view = self.rng.choice([View(), View(), *lossy])
        tokens = self.following(len(cache.tokens), 3)
        for node in range(3):
            if scratch and self.backend.reserve(scratch, 1):
                rows = Rows(scratch, [tokens[node]], [node - 1], 1)
                ((logits, _),) = self.backend.forward([rows], PassSpec(view=view))
                if view == View() and node == 2:
                    self.check(logits[0], [*cache.tokens, *tokens])
        if self.backend.reserve(cache, 3):
            ((logits, _),) = self.backend.forward([chain_rows(cache, tokens, 3)])
            self.check(logits[2], [*cache.tokens, *tokens])
            self.backend.commit(cache, tokens[:2])

    def check(self, logits, text):
        trace = sys.gettrace()
        sys.settrace(None)
        fresh = self.reference.open(())
        ((expected, _),) = self.reference.forward([chain_rows(fresh, text, 1)])
        self.reference.close(fresh)
        assert logits.tobytes() == expected.tobytes()
        self.checked += 1
        sys.settrace(trace)
