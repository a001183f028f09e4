"""Where a network's weights start: from a drafter that exists, or from the target and the first answers."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.choice import Loader
from forerun.errors import ForerunError
from forerun.models.drafters.base import HEAD
from forerun.models.drafters.drafter import Lookup, TrainedDrafter
from forerun.models.drafters.formats import make_network
from forerun.models.model import Model
from forerun.training.batches import Batch
from forerun.training.examples import Example
from forerun.training.optimiser import unit_scales
from forerun.training.plan import Plan
from forerun.training.students.designs import WINDOW, design
from forerun.training.students.network import Frozen, NetworkStudent

_SAMPLED_EXAMPLES = 4
_LOGIT_SPREAD = 2.0
_FIRST_HEAD = 0.1  # any more, and it starts out sure that the last token comes again
# Matrices that add to the residual stream, and those that start it.
_ADDS, _STARTS = re.compile(r"o_proj|down_proj|blocks\.\d+\.layers"), re.compile(r"^fc\.|\.input\.")


def vocabulary_size(plan: Plan, target: Model) -> int:
    """A sixth of a tokenizer's entries make up about 95% of a text."""
    return min(target.vocab_size, plan.vocabulary or max(8192, target.vocab_size // 6 // 1024 * 1024))


def new_student(plan: Plan, target: Model, loader: Loader, examples: Sequence[Example], like: Tensor) -> NetworkStudent:
    vocabulary = _likeliest_tokens(examples, target, vocabulary_size(plan, target))
    config = design(plan, target, len(vocabulary))
    network = make_network(config, (), target.dimensions)
    head = _table(loader.head().rows, vocabulary.tolist(), like)
    frozen = Frozen(
        {"": _table(loader.embeddings().rows, range(target.vocab_size), like)}, dict.fromkeys(network.heads, head)
    )
    frozen.tables.update({name: frozen.tables[""] for name in network.tables if name.startswith("emb.")})
    student = NetworkStudent(config, network, vocabulary, frozen, WINDOW)
    _initialise(student, Batch(examples[:_SAMPLED_EXAMPLES], like.device), torch.Generator().manual_seed(plan.seed))
    return student


def continued_student(
    drafter: TrainedDrafter, target: Model, loader: Loader, like: Tensor, examples: Sequence[Example] = ()
) -> NetworkStudent:
    """It can learn only if it is given `examples` to size its steps by."""
    network, everything = drafter.network, range(target.vocab_size)
    check_can_learn(drafter)
    names = ["", *filter(drafter.has, network.tables)]
    lookups = {name: partial(drafter.embed, name=name, targets=loader.embeddings().rows) for name in names}
    frozen = Frozen(
        {name: _table(lookup, everything, like) for name, lookup in lookups.items()},
        {name: torch.from_numpy(drafter.head_rows(name, loader.head().rows)).to(like) for name in network.heads},
    )
    config = {key: value for key, value in drafter.config.items() if key != "logit_scale"}  # the heads now have it
    student = NetworkStudent(config, network, drafter.vocabulary, frozen, drafter.window)
    is_scaled = drafter.config.get("logit_scale") not in (None, 1)
    student.has_own_head = network.heads == [HEAD] and (drafter.has(HEAD) or is_scaled)
    student.learning_rate /= 3
    with torch.no_grad():
        for name in network.shapes:
            student.weights[name].copy_(torch.from_numpy(drafter.weights(name)))
    if examples:
        _find_scales(student, Batch(examples[:_SAMPLED_EXAMPLES], like.device))
    return student


def check_can_learn(drafter: TrainedDrafter) -> None:
    network = drafter.network
    if network.shift and network.attention and network.attention.layers > 1:
        raise ForerunError(f"{drafter.name} has several layers, and only an EAGLE of one can be trained")


@torch.no_grad()
def _find_scales(student: NetworkStudent, batch: Batch) -> None:
    """A step should change each matrix's outputs by the same share of their usual size."""
    network, head = student.network, next(iter(student.frozen.heads.values())).float()
    for_the_head = _LOGIT_SPREAD / float((head - head.mean(0)).norm(dim=1).mean())
    in_targets_space = network.kind not in ("eagle3", "parallel", "mlp-speculator")
    stream = float(batch.states[batch.roots].std(0).median().nan_to_num(1)) if in_targets_space else 1
    for name in student.weights:
        if name.removesuffix(".weight") in network.heads:
            student.scales[name] = for_the_head
        elif _ADDS.search(name) or _STARTS.search(name):
            student.scales[name] = stream
        elif name == "norm.weight" and not student.factors:
            student.scales[name] = for_the_head
        elif name.startswith("emb."):
            student.scales[name] = (2 / network.width) ** 0.5 * 4


@torch.no_grad()
def _initialise(student: NetworkStudent, batch: Batch, generator: torch.Generator) -> None:
    """The target's states differ in size a thousandfold between dimensions, so each matrix is fitted to its inputs."""
    _find_scales(student, batch)
    weights, network, pending = student.weights, student.network, list[str]()
    for name, weight in weights.items():
        if weight.ndim == 1:
            weight.fill_(student.scales[name] * name.endswith(".weight"))
        elif name.removesuffix(".weight") in network.heads:
            weight.mul_(student.scales[name] * _FIRST_HEAD)
        elif not _ADDS.search(name) and name not in student.factors:
            pending.append(name)
    while pending:  # in the order that they run, since each one's inputs depend on those before
        moments = student.watch_inputs()
        with torch.autocast(
            batch.roots.device.type, student.frozen.tables[""].dtype, student.frozen.tables[""].dtype != torch.float32
        ):
            student.unroll(batch, student.rounds if not network.attention else 1)
        name = next((name for name in moments if name in pending), pending[0])
        pending.remove(name)
        noise = torch.randn(weights[name].shape, generator=generator).to(weights[name])
        scales = unit_scales(moments[name][0] / moments[name][1]) if name in moments else 1
        weights[name].copy_(noise * scales * student.scales[name] / noise.shape[1] ** 0.5)
    if network.kind == "eagle3":
        _let_the_token_through(weights, network.width)


def _let_the_token_through(weights: dict[str, torch.nn.Parameter], width: int) -> None:
    """EAGLE-3 sees its own token only by attending to itself, which random weights would take long to learn."""
    queries, keys, values, mix = (weights[f"layers.0.self_attn.{which}_proj.weight"] for which in "qkvo")
    queries.copy_(keys)
    values.copy_(torch.eye(*values.shape) * (torch.arange(values.shape[1]) < width))
    mix.copy_(torch.eye(*mix.shape))


def _likeliest_tokens(examples: Sequence[Example], target: Model, count: int) -> NDArray[np.int64]:
    """By the target's own laws, with the tokenizer's order as a prior, so that other kinds of text are served too."""
    size = target.vocab_size
    mass = sum(np.bincount(own.top_tokens.ravel(), own.top_probs.ravel(), size) for own in examples)
    prior = 1 / (np.arange(size) + 100)
    scores = mass / np.sum(mass) + prior / prior.sum() / 4
    scores[list(target.end_tokens)] = np.inf
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def _table(lookup: Lookup, tokens: Sequence[int], like: Tensor) -> Tensor:
    pieces = (lookup(list(tokens[start : start + 8192])) for start in range(0, len(tokens), 8192))
    return torch.cat([torch.from_numpy(piece).to(like) for piece in pieces])
