"""Races Forerun, in this process, against peers, taking turns prompt by prompt. Greedy, timed after the first token.

With --long, prompts of that many characters are cut from the file's articles, to time prefill.

Start each server afresh: one that has seen a prompt can copy its own answer.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from forerun.bench.charts import colour, draw_svg
from forerun.bench.chat_client import Endpoint, timed_chat
from forerun.bench.prompts import Question, load_questions
from forerun.engine.decoder import Decoder, make_decoders
from forerun.engine.store import ModelStore
from forerun.recipes.catalogue import find_recipes
from forerun.sampling.options import Sampling


class Timed(NamedTuple):
    text: str
    rate: float
    first_token_seconds: float


def run_forerun(decoder: Decoder, prompt: str, max_tokens: int) -> Timed:
    decoder.models.forget()
    request = decoder.request([{"role": "user", "content": prompt}], Sampling(temperature=0, max_tokens=max_tokens))
    (out,) = decoder.complete([request])
    return Timed(out.text, (len(out.token_ids) - 1) / out.stats.decode_seconds, out.stats.first_token_seconds)


def run_server(endpoint: Endpoint, prompt: str, max_tokens: int) -> Timed:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
    reply = timed_chat(endpoint, body)
    return Timed(reply.text, (reply.tokens - 1) / reply.decode_seconds, reply.first_token_seconds)


def run_openvino(pipeline: Any, draft_tokens: int, prompt: str, max_tokens: int) -> Timed:
    config = pipeline.get_generation_config()
    config.max_new_tokens = max_tokens
    config.do_sample = False
    config.num_assistant_tokens = draft_tokens
    result = pipeline.generate([prompt], config)
    figures = result.perf_metrics
    first = figures.get_ttft().mean / 1e3
    rate = (figures.get_num_generated_tokens() - 1) / (figures.get_generate_duration().mean / 1e3 - first)
    return Timed(result.texts[0], rate, first)


def long_questions(path: Path, characters: int, count: int) -> list[Question]:
    """No two start alike, so that no engine finds one in its prefix cache."""
    articles = "\n\n".join(question.text for question in load_questions(path) if question.task == "summarization")
    texts = (articles[number * characters : (number + 1) * characters] for number in range(count))
    return [
        Question(f"long {number}", "summarization", f"{text}\n\nSummarize this.") for number, text in enumerate(texts)
    ]


def chart(title: str, rates: Mapping[str, float]) -> str:
    """A bar for each, in an SVG that reads on a light or a dark page."""
    names = sorted(rates, key=rates.__getitem__)
    colours = [colour(0) if name.startswith("Forerun") else "#999999" for name in names]

    def draw(axes: Any) -> None:
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=4)
        axes.set_title(title, loc="left")

    return draw_svg(draw, height=0.7 + 0.3 * len(rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    parser.add_argument("--ids")
    parser.add_argument("--long", type=int, nargs=2, metavar=("CHARACTERS", "PROMPTS"))
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--speculate", default="off,auto")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--server", action="append", default=[], metavar="NAME=URL", help="speaks the OpenAI API")
    parser.add_argument("--openvino", nargs=3, metavar=("TARGET", "DRAFT", "LENGTHS"), help="two folders, and as 2,4")
    parser.add_argument("--chart", type=Path, help="an SVG file to write, with matplotlib")
    options = parser.parse_args()

    models = ModelStore(options.model, weights=options.weights)
    runners: dict[str, Callable[[str, int], Timed]] = {
        f"Forerun {decoder.name}": partial(run_forerun, decoder)
        for decoder in make_decoders(models, find_recipes(options.speculate.split(",")))
    }
    for name, url in (server.split("=", 1) for server in options.server):
        runners[name] = partial(run_server, Endpoint(name, url))
    if options.openvino:
        genai = import_module("openvino_genai")
        target, draft, lengths = options.openvino
        pipeline = genai.LLMPipeline(target, "CPU", draft_model=genai.draft_model(draft, "CPU"))
        for length in lengths.split(","):
            runners[f"OpenVINO, {length} drafted"] = partial(run_openvino, pipeline, int(length))

    for run in runners.values():
        run("Name three colours.", 6)
    measurements: dict[str, list[Timed]] = {name: [] for name in runners}
    questions = (
        long_questions(options.prompts, *options.long) if options.long else load_questions(options.prompts, options.ids)
    )
    for question in questions:
        for name, run in runners.items():
            measurements[name].append(run(question.text, options.max_tokens))
            print(f"{question.id} {name}: {measurements[name][-1].rate:.2f} tokens/s", flush=True)
    rates = {}
    for name, timings in measurements.items():
        rates[name] = geometric_mean(timed.rate for timed in timings)
        wait = fmean(timed.first_token_seconds for timed in timings)
        print(f"{name}: {rates[name]:.2f} tokens/s, first token in {wait:.2f} s")
    if options.chart:
        options.chart.write_text(chart(f"Tokens a second, {options.model}", rates))


if __name__ == "__main__":
    main()
