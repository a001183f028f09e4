"""Each objective against a plain calculation from its definition."""

import math

import numpy as np
import pytest
import torch
from engines import open_models
from scipy import special, stats
from scipy.spatial import distance
from tiny import VOCABULARY, reference, reference_logits

from forerun.training.batches import Batch, BatchSampler
from forerun.training.decisions import fit, loss_of
from forerun.training.divergences import DIVERGENCES, coarse_distributions
from forerun.training.examples import DecisionData, Example
from forerun.training.objective import Objective
from forerun.training.optimiser import ScaledMuon
from forerun.training.students.base import Round, Student
from forerun.training.students.standalone import ModelStudent

TOKENS, WIDTH, LENGTHS = 14, 5, (9, 7)


def laws_and_logits():
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(TOKENS), 6), torch.tensor(
        rng.normal(size=(6, TOKENS)), dtype=torch.float32, requires_grad=True
    )


def divergence(name, target, logits, listed=TOKENS - 1):
    """With all but one token listed, the lump is that token."""
    places = torch.arange(listed).expand(len(target), -1)
    return DIVERGENCES[name](
        coarse_distributions(logits, places, torch.tensor(target[:, :listed], dtype=torch.float32))
    )


@pytest.mark.parametrize(
    ("name", "by_scipy"),
    [
        ("forward-kl", stats.entropy),
        ("reverse-kl", lambda target, draft: stats.entropy(draft, target)),
        ("js", lambda target, draft: distance.jensenshannon(target, draft) ** 2),
        ("tv", lambda target, draft: distance.cityblock(target, draft) / 2),
    ],
)
@pytest.mark.parametrize("listed", [TOKENS - 1, 4])
def test_divergences_and_their_gradients(name, by_scipy, listed):
    def expected(target, logits):
        return by_scipy(*([*law[:listed], law[listed:].sum()] for law in (target, special.softmax(logits))))

    target, logits = laws_and_logits()
    losses, plain = divergence(name, target, logits, listed), logits.detach().double().numpy()
    assert losses.tolist() == pytest.approx(list(map(expected, target, plain)), abs=1e-4)
    losses[0].backward()
    slopes = [
        (expected(target[0], plain[0] + step) - expected(target[0], plain[0] - step)) / 2e-5
        for step in 1e-5 * np.eye(TOKENS)
    ]
    assert logits.grad[0].tolist() == pytest.approx(slopes, abs=1e-4)


def test_tvd_plus_plus_is_the_gradient_of_total_variation_over_the_rewards_spread():
    target, logits = laws_and_logits()
    own, plain = (torch.autograd.grad(divergence(name, target, logits).sum(), logits)[0] for name in ("tvd++", "tv"))
    spread = (target > special.softmax(logits.detach().numpy(), 1)).std()
    np.testing.assert_allclose(own, plain / spread, atol=1e-4)


def test_tokens_that_the_drafter_lacks_are_left_out_of_the_targets_law():
    laws = coarse_distributions(torch.zeros(1, 4), torch.tensor([[2, -1]]), torch.tensor([[0.3, 0.5]]))
    assert laws.target[0].tolist() == pytest.approx([0.6, 0, 0.4]) and laws.draft[0].tolist() == [0.25, 0, 0.75]


class Fixed(Student):
    """Its logits and states are its parameters."""

    depth = 3

    def __init__(self, seed, rounds=1, predicts_states=False):
        super().__init__()
        generator, self.rounds, self.predicts_states = torch.Generator().manual_seed(seed), rounds, predicts_states
        self.logits = torch.nn.Parameter(torch.randn(3, sum(LENGTHS), TOKENS, generator=generator))
        self.states = torch.nn.Parameter(2 * torch.randn(3, sum(LENGTHS), WIDTH, generator=generator))
        self.places, self.detached = torch.arange(TOKENS), None

    def unroll(self, batch, rounds, detach=False):
        self.detached, places = detach, [batch.rows_at(depth) for depth in range(rounds)]
        return [Round(d, *at, self.logits[d, at[0]], self.states[d, at[0]]) for d, at in enumerate(places)]

    def make_optimiser(self):
        raise NotImplementedError

    def save(self, folder, record):
        raise NotImplementedError


def examples():
    rng, made = np.random.default_rng(1), []
    for length in LENGTHS:
        laws = rng.dirichlet(np.ones(TOKENS), length - 1).astype(np.float32)
        order = np.argsort(-laws, 1)[:, :-1].astype(np.int32)
        states = torch.randn(length, WIDTH).bfloat16().view(torch.uint16).numpy()
        made.append(
            Example(
                rng.integers(TOKENS, size=length + 1, dtype=np.int32), states, order, np.take_along_axis(laws, order, 1)
            )
        )
    return made


def by_hand(student, names, rounds, reference=None):
    """One root and depth at a time."""
    batch, total, start = Batch(examples(), torch.device("cpu")), 0.0, 0

    def target(row):
        law = np.full(TOKENS, 1 - float(batch.top_probs[row].sum()))
        law[batch.top_tokens[row]] = batch.top_probs[row]
        return law

    def draft(who, depth, row):
        return special.softmax(who.logits[depth, row].detach().numpy())

    states = student.states.detach().numpy()
    for length in LENGTHS:
        roots = range(start + 2, start + length)
        for depth in range(rounds):
            rows = [root + depth for root in roots if root + depth < start + length]
            if "griffin" in names:
                rows = [
                    row
                    for row in rows
                    if all(
                        int(batch.next_tokens[row - depth + d]) in np.argsort(-draft(student, d, row - depth + d))[:3]
                        for d in range(depth)
                    )
                ]
            losses = {row: stats.entropy(target(row), draft(student, depth, row)) for row in rows}
            if reference:
                rows.sort(key=lambda row: stats.entropy(target(row), draft(reference, depth, row)) - losses[row])
                rows = rows[: round(0.4 * len(rows))]
            for row in rows:
                loss = losses[row]
                if student.predicts_states:
                    loss = special.huber(1, states[depth, row] - batch.states[row].numpy()).mean() + 0.1 * loss
                if "hass" in names:
                    loss -= sum(
                        target(row)[t] * math.log(draft(student, depth, row)[t]) for t in np.argsort(-target(row))[:10]
                    )
                if "coral" in names and depth:
                    likeness = [(1 - distance.cosine(states[depth, row], states[0, other])) / 0.07 for other in roots]
                    loss -= 0.15 * special.log_softmax(likeness)[roots.index(row)]
                total += 0.8**depth * loss
        start += length
    return batch, total / sum(0.8**depth for depth in range(rounds))


@pytest.mark.parametrize(
    ("names", "own_rounds", "predicts_states", "rounds"),
    [
        ((), 3, False, 3),
        ((), 1, True, 1),
        (("hass",), 1, True, 3),
        (("coral",), 3, False, 3),
        (("griffin",), 1, True, 3),
        (("adaspec",), 2, False, 2),
        (("hass", "coral", "griffin"), 1, True, 3),
    ],
    ids=str,
)
def test_whole_objectives(names, own_rounds, predicts_states, rounds):
    student, reference = Fixed(0, own_rounds, predicts_states), Fixed(1) if "adaspec" in names else None
    batch, expected = by_hand(student, names, rounds, reference)
    assert Objective(student, names, reference)(batch).item() == pytest.approx(expected, rel=1e-4)
    assert student.detached == ("hass" in names)


def test_losses_of_decision_heads():
    said, labels = torch.tensor([2.0, -1.0, 0.5, 0.0]), torch.tensor([1.0, 1.0, 1.0, 0.0])
    logs = np.log([special.expit(2), special.expit(-1), special.expit(0.5), 0.5])
    assert float(loss_of("specdec++", said, labels)) == pytest.approx(-logs.mean())
    assert float(loss_of("judge", said, labels)) == pytest.approx(-(logs[:3].mean() + logs[3]) / 2)
    assert float(loss_of("adaeagle", said, labels)) == pytest.approx((1 + 2 * 2 + 2 * 0.5 + 0) / 4)


@pytest.mark.parametrize("kind", ["specdec++", "disco", "adaeagle", "judge"])
def test_a_head_learns_a_rule(kind):
    features = np.random.default_rng(0).normal(5, 3, (2, 2000, 6)).astype(np.float32)
    labels = np.clip(features[..., -1].round(), 0, 8) if kind == "adaeagle" else features[..., -1] > 4
    learned, held_out = ([DecisionData(*pair)] for pair in zip(features, labels.astype(np.float32), strict=True))
    assert fit(kind, learned, held_out, 300, 0.01, 0)[1][-1].acceptance[0] > 0.9


def test_a_step_moves_outputs_alike_however_the_inputs_are_scaled():
    torch.manual_seed(0)
    inputs, wanted, changes = torch.randn(4000, 8), torch.randn(8, 8), []
    for scales in (torch.ones(8), torch.tensor([1, 1000, 1, 1, 30, 1, 2, 1.0])):
        weight, rows = torch.nn.Parameter(torch.zeros(8, 8)), inputs * scales
        optimiser = ScaledMuon([{"params": [weight], "name": "w", "lr": 0.1}])
        optimiser.observe({"w": rows.square().mean(0)})
        (rows @ weight.T - inputs @ wanted).square().mean().backward()
        optimiser.step()
        changes.append((rows @ weight.T).detach())
    assert 0.06 < changes[0].std() < 0.12 and (changes[0] - changes[1]).std() < 0.1 * changes[0].std()


def test_a_deck_deals_every_example_once_a_pass_and_can_go_on():
    cards = [Example(number, np.zeros(5), np.zeros(3), None) for number in range(10)]
    batches = BatchSampler(cards, (0,))
    taken = [card.tokens for _ in range(10) for card in batches.next_batch(4)]
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10)) and taken[:10] != taken[10:]
    assert [card.tokens for card in BatchSampler(cards, (0,), taken=12).next_batch(4)] == taken[12:14]
    assert len(BatchSampler([card._replace(states=np.zeros(30)) for card in cards], (0,)).next_batch(20)) == 3


def test_each_exit_adds_the_loss_of_the_model_cut_off_there(deep):
    rng, text = np.random.default_rng(0), list(range(40, 50))
    target_probs = rng.dirichlet(np.ones(VOCABULARY), 6).astype(np.float32)  # after the tokens at 3 to 8
    order = np.argsort(-target_probs, 1)[:, :-1].astype(np.int32)
    states = np.zeros((len(text) - 1, 1), np.uint16)
    example = Example(np.array(text, np.int32), states, order, np.take_along_axis(target_probs, order, 1))
    batch, model, cut = Batch([example], torch.device("cpu")), open_models(deep).model, reference(deep)
    losses = []
    for layers in (7, 3, 1):
        cut.model.layers = cut.model.layers[:layers]
        draft_probs = special.softmax(reference_logits(cut, text[:-1]), 1)
        losses.append(sum(stats.entropy(target_probs[root - 3], draft_probs[root]) for root in batch.roots.tolist()))
    student = ModelStudent(model, model, torch.device("cpu"), exits=[1, 3])
    assert Objective(student, ())(batch).item() == pytest.approx(np.mean(losses), rel=1e-4)
    assert losses[0] != pytest.approx(np.mean(losses), rel=1e-3)
