"""Pass costs and a race against transformers on a GPU, with nothing to download.

The weights are random, in the shapes of Llama-3-8B and Llama-3.2-1B. A hook scripts each model's next token: the
target walks a random cycle through the vocabulary, so nothing can be copied, and the draft model knows a given share
of that cycle.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch
import transformers

from forerun.backends.torch import attention, loader
from forerun.backends.torch.fixed import FixedBackend
from forerun.backends.torch.graphs import Inputs, Outputs
from forerun.engine.decoder import Decoder, make_decoders
from forerun.engine.store import ModelStore
from forerun.models.model import Live
from forerun.recipes.catalogue import find_recipes
from forerun.sampling.options import Sampling

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FULL = (128256, 4096, 14336, 32, 32), (128256, 2048, 8192, 16, 32)
_TINY = (2048, 64, 128, 2, 16), (2048, 32, 64, 1, 16)
_PROMPT_TOKENS = 128


def scripted_model(shape: tuple[int, ...], following: torch.Tensor) -> Any:
    settings = dict(zip(_FIELDS, shape, strict=True))
    config = transformers.LlamaConfig(
        **settings, num_key_value_heads=8, max_position_embeddings=8192, eos_token_id=None
    )
    with following.device:
        kind = torch.bfloat16 if following.is_cuda else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=kind).eval().requires_grad_(False)

    def script(_: Any, __: Any, arguments: dict[str, Any], output: Any) -> None:
        kept = arguments.get("logits_to_keep", 0)
        tokens = arguments["input_ids"][:, kept if isinstance(kept, torch.Tensor) else slice(-kept, None)]
        output.logits.scatter_(2, following[tokens][:, :, None], 100)

    model.register_forward_hook(script, with_kwargs=True)
    return model


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait(device)
    start = time.perf_counter()
    action()
    wait(device)
    return time.perf_counter() - start


@torch.inference_mode()
def report_passes(backend: FixedBackend, network: Any, context: int) -> None:
    """The bandwidth is that of a sum over 1 GB."""
    device = backend.device
    cache = backend.open(())
    block = torch.ones(2**28 if device.type == "cuda" else 2**20, device=device)
    bandwidth = block.nbytes / min(seconds_of(block.sum, device) for _ in range(20))
    streamed = sum(weights.nbytes for weights in network.parameters()) - network.get_input_embeddings().weight.nbytes
    backend.reserve(cache, context + 64)
    print(f"At {context} tokens of context:")
    costs = {}
    for rows in (1, 2, 4, 8, 16, 32, 64):
        nodes = torch.arange(rows, device=device)
        chain = torch.ones(rows, rows, device=device).tril().bool()
        starts = torch.tensor([context], device=device)

        def one_pass(inputs: Inputs, nodes: Any = nodes, chain: Any = chain, starts: Any = starts) -> Outputs:
            return (backend.logits(backend.trees(inputs["table"], starts, chain), nodes, nodes[None]),)

        run = partial(backend.graphs.run, ("timing", rows), one_pass, {"table": backend.page_table([cache])})
        costs[rows] = median(seconds_of(run, device) for _ in range(15))
        print(f"{rows} rows: {costs[rows] * 1e3:.2f} ms, {costs[rows] / costs[1]:.2f} times one row")
    backend.close(cache)
    print(f"One row streams {streamed / costs[1] / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s")


def run_forerun(decoder: Decoder, prompt: torch.Tensor, count: int) -> list[int]:
    return decoder.complete([decoder.request(prompt.tolist(), Sampling(temperature=0, max_tokens=count))])[0].token_ids


def run_transformers(model: Any, assistant: Any, prompt: torch.Tensor, count: int) -> list[int]:
    for each in filter(None, (model, assistant)):
        each.set_attn_implementation("sdpa")
    try:
        options = {"max_new_tokens": count, "do_sample": False, "assistant_model": assistant}
        return list(model.generate(prompt[None], **options)[0, len(prompt) :].tolist())
    finally:
        for each in filter(None, (model, assistant)):
            each.set_attn_implementation(attention.NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--acceptance", type=float, default=0.75)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the script")
    options = parser.parse_args()
    device = torch.device(options.device)
    shapes = _TINY if options.tiny else _FULL
    loader.FIXED_SHAPE_DEVICES.add(device.type)
    torch.manual_seed(0)
    cycle = torch.randperm(shapes[0][0], device=device)
    following = torch.empty_like(cycle).scatter_(0, cycle, cycle.roll(-1))
    guessed = torch.where(torch.rand(len(cycle), device=device) < options.acceptance, following, following.roll(1))
    target, draft = map(scripted_model, shapes, (following, guessed))
    models = ModelStore(Live(target, False), draft=Live(draft, False), memory="64MB" if options.tiny else "4GB")
    decoders = make_decoders(models, find_recipes(["off", "draft-model", "auto"]))
    runners: dict[str, Callable[[torch.Tensor, int], list[int]]] = {
        "transformers": partial(run_transformers, target, None),
        "transformers, assisted": partial(run_transformers, target, draft),
        **{f"Forerun {decoder.name}": partial(run_forerun, decoder) for decoder in decoders},
    }
    rates: dict[str, list[float]] = {name: [] for name in runners}
    count = options.max_tokens
    for text in torch.split(cycle, _PROMPT_TOKENS + count)[: options.prompts + 1]:
        for name, run in runners.items():
            models.forget()
            start = time.perf_counter()
            if run(text[:_PROMPT_TOKENS], count) != text[_PROMPT_TOKENS:].tolist():
                raise SystemExit(f"{name} left the script")
            rates[name].append(count / (time.perf_counter() - start))
    for name, prompt_rates in rates.items():
        print(f"{name}: {geometric_mean(prompt_rates[1:]):.1f} tokens/s, prompt included")  # the first prompt warms up
    assert isinstance(models.target, FixedBackend)
    for context in (_PROMPT_TOKENS, 256 if options.tiny else 4000):
        report_passes(models.target, target, context)
    print("Targets: 70% of the bandwidth, and 16 rows within 1.15 times one row")
    if models.target.graphs.failures:
        raise SystemExit("some passes ran without a graph")


if __name__ == "__main__":
    main()
