"""A drafter that reads the target's states, with weights that learn."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.torch.arithmetic import TorchArithmetic
from forerun.files import atomic_writer
from forerun.models.drafters.base import Network
from forerun.models.drafters.record import Record
from forerun.training.batches import Batch
from forerun.training.optimiser import ScaledMuon
from forerun.training.students.base import Moments, Round, Student
from forerun.training.students.memory import Unrolled

_BORROW_THE_HEAD = ("eagle", "kangaroo", "eesd", "parallel")
_REPORTED_DEPTH = 4
_VECTOR_RATE = 2


class Frozen(NamedTuple):
    """Tables that do not learn, by name. That of no name is the target's embeddings."""

    tables: dict[str, Tensor]
    heads: dict[str, Tensor]


class _Factored(TorchArithmetic):
    """Where a table or head is the drafter's own, it is a frozen one times a square matrix that learns.

    So what one token teaches holds for all that are like it, which matters when most are seen once or never.
    """

    def __init__(self, weights: Mapping[str, Tensor], frozen: Frozen, moments: Moments | None) -> None:
        super().__init__(weights, self._look_up)
        self._frozen, self._moments = frozen, moments

    def linear(self, rows: Tensor, name: str) -> Tensor:
        if f"{name}.weight" in self.weights:
            self._see(rows, f"{name}.weight")
            rows = super().linear(rows, name)
        return torch.nn.functional.linear(rows, self._frozen.heads[name]) if name in self._frozen.heads else rows

    def _see(self, rows: Tensor, name: str) -> None:
        if self._moments is not None and name not in self._moments:
            self._moments[name] = torch.linalg.vector_norm(rows.detach(), dim=0).float().square(), len(rows)

    def _look_up(self, tokens: Tensor, name: str) -> Tensor:
        rows = self._frozen.tables.get(name, self._frozen.tables[""])[tokens].float()
        return self.linear(rows, name)


class NetworkStudent(Student):
    learning_rate, slows_with_length = 0.03, True

    def __init__(
        self, config: dict[str, Any], network: Network, vocabulary: NDArray[np.int64], frozen: Frozen, window: int
    ) -> None:
        super().__init__()
        self.config, self.network, self.vocabulary, self.frozen, self.window = (
            config,
            network,
            vocabulary,
            frozen,
            window,
        )
        device, width = frozen.tables[""].device, network.width
        self.places = torch.full((len(frozen.tables[""]),), -1, device=device)
        self.places[torch.from_numpy(vocabulary).to(device)] = torch.arange(len(vocabulary), device=device)
        factored = [] if network.kind in _BORROW_THE_HEAD else network.heads
        self.factors = [f"{name}.weight" for name in (*factored, *(t for t in network.tables if t.startswith("emb.")))]
        self.weights = {
            name: torch.nn.Parameter(torch.zeros(shape, device=device)) for name, shape in network.shapes.items()
        }
        self.weights |= {name: torch.nn.Parameter(torch.eye(width, device=device)) for name in self.factors}
        self._registered = torch.nn.ParameterList(self.weights.values())
        self.scales = dict.fromkeys(self.weights, 1.0)  # of each one's outputs
        self._moments: Moments | None = None
        self.has_own_head = False  # a frozen head that is not the target's, and so must be saved

        self.depth = min(network.depth, _REPORTED_DEPTH)
        self.rounds = {"eagle": 1, "eagle3": 3}.get(network.kind, 1 if network.exits_early else network.depth)
        self.stride, self.predicts_states = max(1, network.block // 2), network.kind == "eagle"
        # The optimiser's share of a step grows with the width and falls with the rows.
        self.batch_tokens = max(768, width)

    def unroll(self, batch: Batch, rounds: int, detach: bool = False) -> list[Round]:
        moments, self._moments = self._moments, None
        return self.unroll_with(_Factored(self.weights, self.frozen, moments), batch, rounds, detach)

    def unroll_with(self, a: TorchArithmetic, batch: Batch, rounds: int, detach: bool = False) -> list[Round]:
        network, memory, results = self.network, Unrolled(self.network, batch, self.window), []
        if network.attention:
            fused = network.fuse(a, batch.states)
            network.remember(a, memory, fused, batch.next_tokens if network.shift else batch.tokens)
            state = fused[batch.roots - 1]
        else:
            state = network.fuse(a, batch.states[batch.roots - 1])
        if network.block > 1:
            tokens = torch.tensor(network.block_of(0), device=state.device).repeat(len(state), 1)
            tokens[:, 0] = batch.tokens[batch.roots]
            block = network.step(a, memory, None, tokens.flatten(), 0).unflatten(0, tokens.shape)[:, -network.depth :]
        for depth in range(rounds):
            rows, valid = batch.rows_at(depth)
            if network.block > 1:
                state = block[:, depth]
            else:
                state = fused[rows] if network.exits_early else state.detach() if detach and depth else state
                state = network.step(a, memory, state, batch.tokens[rows], depth)
            logits = a.linear(network.read_out(a, state, depth), network.head(depth))
            results.append(Round(depth, rows, valid, logits, state))
        return results

    def watch_inputs(self) -> Moments:
        self._moments = {}
        return self._moments

    def make_optimiser(self) -> torch.optim.Optimizer:
        return ScaledMuon(
            {"params": [weight], "name": name, "lr": self.scales[name] * (1 if weight.ndim == 2 else _VECTOR_RATE)}
            for name, weight in self.weights.items()
        )

    @torch.no_grad()
    def save(self, folder: Path, record: Record) -> None:
        tensors, kind = {name: weight.detach() for name, weight in self.weights.items()}, self.network.kind
        for name, rows in (*self.frozen.heads.items(), *self.frozen.tables.items()):
            if (factor := tensors.get(f"{name}.weight")) is not None:
                tensors[f"{name}.weight"] = rows.float() @ (factor if name in self.frozen.heads else factor.T)
            elif name in self.frozen.tables and name:
                tensors[f"{name}.weight"] = rows
        tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}
        vocabulary = torch.from_numpy(self.vocabulary)
        if self.has_own_head or "draft_vocab_size" in self.config:
            tensors.setdefault("lm_head.weight", self.frozen.heads["lm_head"].to("cpu", torch.bfloat16))
        if "draft_vocab_size" in self.config:
            tensors |= {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": self.places.cpu() >= 0}
        elif "truncated_vocab_size" in self.config:
            tensors["token_map"] = vocabulary
        else:
            record = replace(record, vocabulary=self.vocabulary.tolist())
        if kind == "eagle3" and "speculators_model_type" not in self.config:  # SGLang knows this name only
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        with atomic_writer(folder / "model.safetensors") as file:
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))
        with atomic_writer(folder / "config.json") as file:
            file.write(json.dumps(self.config, indent=2).encode())
        replace(record, kind=kind, window=self.window).write(folder)
