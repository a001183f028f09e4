"""The checks that each guarantee calls for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from forerun.audit.enumeration import KINDS, NotEnumerableError, Toy, distance, output_law, toy_drafter
from forerun.audit.fit import FALSE_ALARMS, POWER, Fit
from forerun.audit.reread import nudged, reread, rounding_of
from forerun.drafting.base import Drafter, DraftRequest
from forerun.engine.decoder import Decoder
from forerun.engine.results import Output
from forerun.errors import ForerunError
from forerun.models.reader import Prompt
from forerun.sampling.options import Sampling
from forerun.tree import DraftTree, Drawn

_ROUNDING = 1e-6  # a rule may work in float32
_BATCH = 16
_LENGTH = 3


@dataclass(frozen=True)
class Finding:
    check: str
    holds: bool | None  # None if it only measures, or could not tell
    words: str
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def drafted_nothing(self) -> bool:
        return self.figures.get("drafted") == 0


@dataclass(frozen=True)
class Audit:
    decoder: Decoder
    plain: Decoder
    prompts: Sequence[Prompt]
    sampling: Sampling
    tokens: int
    progress: Callable[[str], None]

    def run(self) -> Iterator[Finding]:
        guarantee, greedy = self.decoder.loop.verifier.guarantee, replace(self.sampling, temperature=0)
        samples = not self.plain.request(self.prompts[0], self.sampling).sampler.greedy
        self.decoder.loop.drafter = _WithinLimits(self.decoder.loop.drafter)
        if guarantee == "lossy":
            yield self._divergence()
            return
        yield self._identity("greedy text", greedy)
        if samples and guarantee == "same-tokens":
            yield self._identity("sampled text", self.sampling)
        elif samples:
            yield self._enumeration()
            yield self._fit()

    def _identity(self, check: str, sampling: Sampling) -> Finding:
        """Half of the prompts run alone and half in one batch. Plain decoding starts from an empty cache."""
        self.progress(f"Comparing {check} with plain decoding")
        sampling, half = replace(sampling, logprobs=0), len(self.prompts) // 2
        self.plain.forget()
        expected = self.plain.complete([self.plain.request(prompt, sampling) for prompt in self.prompts])
        self.decoder.forget()
        requests = [self.decoder.request(prompt, sampling) for prompt in self.prompts]
        batches = [*([request] for request in requests[:half]), requests[half:]]
        outputs = [output for batch in batches for output in self.decoder.complete(batch)]
        figures, rounding, ties = _counts(outputs), rounding_of(self.decoder.models), 0
        for number, (prompt, output, plain) in enumerate(zip(self.prompts, outputs, expected, strict=True), 1):
            for place, (own, true) in enumerate(zip(output.logprobs or (), plain.logprobs or (), strict=False), 1):
                if own.token_id == true.token_id and abs(own.logprob - true.logprob) <= 2 * rounding:
                    continue
                if own.token_id != true.token_id and self._is_near_tie(prompt, sampling, output.token_ids[:place]):
                    ties += 1
                    break
                words = (
                    f"Token {place} of answer {number} is {own.text!r} at log-probability {own.logprob:.7g}, "
                    f"where plain decoding gives {true.text!r} at {true.logprob:.7g}."
                )
                return Finding(check, False, words, figures)
        words = (
            f"All {figures['tokens']} tokens{'' if rounding else ' and their log-probabilities'} are plain decoding's."
        )
        if ties:
            words = (
                f"{ties} of {len(outputs)} answers part from plain decoding, each at a tie within PyTorch's rounding."
            )
        return _unless_idle(Finding(check, None if ties else True, words, figures | {"near_ties": ties}))

    def _is_near_tie(self, prompt: Prompt, sampling: Sampling, answer: Sequence[int]) -> bool:
        if not (rounding := rounding_of(self.decoder.models)):
            return False
        for place, (request, token, logits, _) in enumerate(reread(self.plain, prompt, sampling, answer, None), 1):
            if place == len(answer) and request.sampler.draw(nudged(logits, token, rounding), ()) == token:
                return True
        return False

    def _enumeration(self) -> Finding:
        verifier, drawn = self.decoder.loop.verifier, self.decoder.loop.drafter.drawn
        errors, obstacles = dict[str, float](), list[str]()
        self.progress("Enumerating the verifier's law on a tiny vocabulary")
        for toy in map(Toy, KINDS):
            try:
                law = output_law(toy, toy_drafter(toy, drawn), verifier, _LENGTH)
                if law != output_law(toy, toy_drafter(toy, drawn), verifier, _LENGTH):
                    raise NotEnumerableError("it has randomness or memory beside the sampler's dice")
                errors[toy.kind] = distance(law, toy.law((), _LENGTH))
            except NotEnumerableError as error:
                obstacles.append(str(error))
                break
            except Exception as error:  # it may need the real vocabulary, which the next check gives it
                obstacles.append(f"on laws that are {toy.kind} it raises {error!r}")
        biased = [kind for kind, error in errors.items() if not error < _ROUNDING]
        if obstacles and not biased:
            return Finding("exact law", None, f"The verifier could not be enumerated: {obstacles[0]}.")
        worst = max(biased or errors, key=errors.__getitem__)
        laws = f"laws that are {worst}" if biased else f"{len(errors)} kinds of law"
        words = f"Over every outcome on {laws}, its total variation from the target is {errors[worst]:.1g}."
        return Finding("exact law", not biased, words, {"total_variation": errors})

    def _fit(self) -> Finding:
        fit, figures = self._generate()
        p_values = fit.p_values()
        order = min(p_values, key=p_values.__getitem__)
        figures |= {"p_values": p_values, "impossible": fit.impossible, "detectable": fit.detectable(), "power": POWER}
        if fit.impossible:
            return Finding(
                "fit", False, f"{fit.impossible} of {fit.tokens} tokens have no probability at all.", figures
            )
        words = f"p = {p_values[order]:.2g} on {fit.tokens} tokens, ordered by {order}."
        if p_values[order] < FALSE_ALARMS:
            return Finding("fit", False, f"{words} An exact recipe fails in {FALSE_ALARMS:.1%} of audits.", figures)
        words += f" A shift of {fit.detectable():.1%} of the probability would be found {POWER:.0%} of the time."
        return _unless_idle(Finding("fit", True, words, figures))

    def _divergence(self) -> Finding:
        fit, figures = self._generate()
        value, error = fit.divergence()
        bound = "at least " * bool(fit.p_values())
        words = f"Each token is {bound}{value:.3f} ± {error:.3f} from the target's law in total variation."
        finding = Finding("divergence", None, words, figures | {"total_variation": value, "standard_error": error})
        return _unless_idle(finding) if finding.drafted_nothing else finding

    def _generate(self) -> tuple[Fit, dict[str, Any]]:
        fit, outputs, runs = Fit(self.plain), list[Output](), count()
        greedy = self.plain.request(self.prompts[0], self.sampling).sampler.greedy  # then a prompt has one answer
        while fit.tokens < self.tokens and not (greedy and outputs):
            self.progress(f"Sampling: {fit.tokens}/{self.tokens} tokens")
            numbers = [next(runs) for _ in range(len(self.prompts) if greedy else _BATCH)]
            seeds = [((self.sampling.seed or 0) * 2**32 + number) % 2**64 for number in numbers]
            asked = [
                (self.prompts[n % len(self.prompts)], replace(self.sampling, seed=seed))
                for n, seed in zip(numbers, seeds, strict=True)
            ]
            outputs += self.decoder.complete([self.decoder.request(*each) for each in asked])
            for each, output in zip(asked, outputs[-len(asked) :], strict=True):
                fit.add(*each, output.token_ids)
        return fit, _counts(outputs)


def check_something_was_drafted(findings: Sequence[Finding]) -> None:
    """Without drafts any recipe decodes plainly, so such an audit must not pass."""
    if idle := [finding.check for finding in findings if finding.drafted_nothing]:
        raise ForerunError(
            f"nothing was drafted in the check of {' or '.join(idle)}, so the guarantee was not tested: "
            "give the recipe what it drafts from, or other --prompts"
        )


class _WithinLimits(Drafter):
    """A tree that breaks its limits works until memory or the context runs short, so it is refused here."""

    def __init__(self, drafter: Drafter) -> None:
        self.parts, self._drafter = (drafter,), drafter

    @property
    def drawn(self) -> Drawn:
        return self._drafter.drawn

    def share_pass(self, rows: int) -> None:
        self._drafter.share_pass(rows)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = self._drafter.propose(requests)
        for request, tree in zip(requests, trees, strict=True):
            if len(tree) - 1 > request.node_limit or max(map(len, tree.branches)) > request.depth_limit:
                raise ForerunError("the drafter's tree is past its subject's node_limit or depth_limit")
        return trees


def _counts(outputs: Sequence[Output]) -> dict[str, Any]:
    return {
        "tokens": sum(len(output.token_ids) for output in outputs),
        "drafted": sum(output.stats.drafted for output in outputs),
        "accepted": sum(output.stats.accepted for output in outputs),
    }


def _unless_idle(finding: Finding) -> Finding:
    if not (drafted := finding.figures["drafted"]):
        return replace(finding, holds=None, words=f"{finding.words} But nothing was drafted, so that shows nothing.")
    return replace(finding, words=f"{finding.words} {finding.figures['accepted']} of {drafted} guesses were accepted.")
