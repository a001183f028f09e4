"""The one trainer. Accelerate gives it several processes and mixed precision."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from accelerate import Accelerator

from forerun.errors import EngineError, ForerunError, first_line
from forerun.files import atomic_writer
from forerun.stored import read_header
from forerun.training.batches import Batch
from forerun.training.examples import Example
from forerun.training.objective import Objective, agreements
from forerun.training.optimiser import ScaledMuon

_WARM_UP_STEPS = 10
_STEADY_SHARE = 0.3
_SHORT_RUN_STEPS, _SLOWING = 100, 0.3
_JUDGED_AT_ONCE = 4


def make_accelerator(device: str) -> Accelerator:
    """Takes bfloat16 where the hardware has it, unless the launcher has said otherwise."""
    on_a_gpu = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    if on_a_gpu and torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device != "mps" and torch.cpu._is_avx512_bf16_supported()
    if device.startswith("cuda:"):
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", device)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "bf16" if has_bfloat16 else "no")
    return Accelerator(cpu=not on_a_gpu and device != "mps", mixed_precision=precision)


def frozen_like(accelerator: Accelerator) -> torch.Tensor:
    """The device and type for tables that do not learn."""
    kind = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
    return torch.empty(0, device=accelerator.device, dtype=kind)


class Trainer:
    def __init__(self, accelerator: Accelerator, objective: Objective, learning_rate: float | None = None) -> None:
        self._accelerator, self.student, self.steps = accelerator, objective.student, 0
        self._own = self.student.make_optimiser()
        self._rates = [group["lr"] * (learning_rate or self.student.learning_rate) for group in self._own.param_groups]
        self._slows = self.student.slows_with_length and learning_rate is None
        if isinstance(self._own, ScaledMuon):
            self._own.precision = frozen_like(accelerator).dtype
        self._objective, self._optimiser = accelerator.prepare(objective, self._own)

    def step(self, examples: Sequence[Example], progress: float) -> float:
        """Every process is given the whole batch, and takes its share. Returns the loss for each root."""
        accelerator, student, processes = self._accelerator, self.student, self._accelerator.num_processes
        rate = min(1, (self.steps + 1) / _WARM_UP_STEPS, (1 - progress) / (1 - _STEADY_SHARE))
        if self._slows and progress > 0:
            rate *= min(1, _SHORT_RUN_STEPS * progress / max(1, self.steps)) ** _SLOWING
        for group, peak in zip(self._own.param_groups, self._rates, strict=True):
            group["lr"] = peak * max(rate, 0.005)
        batch = Batch(examples[accelerator.process_index :: processes], accelerator.device, student.stride, self.steps)
        roots = sum(example.roots for example in examples) / student.stride
        moments = student.watch_inputs()
        loss = self._objective(batch) / roots
        accelerator.backward(loss * processes)  # the gradients are averaged
        if moments and isinstance(self._own, ScaledMuon):
            counts = accelerator.reduce(loss.new_tensor([count for _, count in moments.values()]), "sum")
            sums = (accelerator.reduce(own, "sum") for own, _ in moments.values())
            self._own.observe({name: own / count for name, own, count in zip(moments, sums, counts, strict=True)})
        total = float(accelerator.reduce(loss.detach(), "sum"))
        if not np.isfinite(total):
            raise EngineError("the loss is no longer finite: start again with a lower --learning-rate")
        accelerator.clip_grad_norm_(student.parameters(), 1)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.steps += 1
        return total

    def evaluate(self, examples: Sequence[Example]) -> Iterator[list[float]]:
        """Acceptance by depth, after each few examples. The last is that of them all."""
        counts = np.zeros((self.student.depth, 2))
        for start in range(0, len(examples), _JUDGED_AT_ONCE):
            with self._accelerator.autocast():
                batch = Batch(examples[start : start + _JUDGED_AT_ONCE], self._accelerator.device)
                counts += agreements(self.student, batch)
            yield (counts[:, 0] / np.maximum(1, counts[:, 1])).tolist()

    def save(self, path: Path, notes: dict[str, Any]) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for place, weight in enumerate(self._learning):
            own = {"weight": weight, **self._own.state.get(weight, {})}
            tensors |= {f"{place}.{name}": tensor.detach().cpu().contiguous() for name, tensor in own.items()}
        with atomic_writer(path) as file:
            file.write(safetensors.torch.save(tensors, {"notes": json.dumps({**notes, "steps": self.steps})}))

    @torch.no_grad()
    def restore(self, path: Path) -> dict[str, Any]:
        try:
            notes, learning = dict(json.loads(read_header(path)[0]["__metadata__"]["notes"])), self._learning
            for key, tensor in safetensors.torch.load_file(path).items():
                place, name = key.split(".")
                if name == "weight":
                    learning[int(place)].copy_(tensor)
                else:
                    self._own.state[learning[int(place)]][name] = tensor.to(self._accelerator.device, copy=True)
            self.steps = notes["steps"]
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            raise ForerunError(f"{path} is damaged ({first_line(error)}): delete its folder, and start again") from None
        return notes

    @property
    def _learning(self) -> list[torch.Tensor]:
        return [weight for group in self._own.param_groups for weight in group["params"]]
