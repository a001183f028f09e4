"""Races Forerun, in this process, against peers, taking turns prompt by prompt. Greedy, timed after the first token.

Start each server afresh: one that has seen a prompt can copy its own answer.
"""

import argparse
import json
import time
import urllib.request
from collections.abc import Callable, Mapping
from functools import partial
from html import escape
from importlib import import_module
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from forerun.bench.prompts import load_questions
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


def run_server(url: str, prompt: str, max_tokens: int) -> Timed:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    post = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    with urllib.request.urlopen(post, timeout=1800) as reply:
        events = [(time.perf_counter(), json.loads(line[5:])) for line in reply if line.startswith(b"data: {")]
    pieces = [(at, text) for at, event in events for c in event["choices"] if (text := c["delta"].get("content"))]
    rate = (events[-1][1]["usage"]["completion_tokens"] - 1) / (events[-1][0] - pieces[0][0])
    return Timed("".join(text for _, text in pieces), rate, pieces[0][0] - start)


def run_openvino(pipeline: Any, draft_tokens: int, prompt: str, max_tokens: int) -> Timed:
    config = pipeline.get_generation_config()
    config.max_new_tokens, config.do_sample, config.num_assistant_tokens = max_tokens, False, draft_tokens
    result = pipeline.generate([prompt], config)
    figures = result.perf_metrics
    first = figures.get_ttft().mean / 1e3
    rate = (figures.get_num_generated_tokens() - 1) / (figures.get_generate_duration().mean / 1e3 - first)
    return Timed(result.texts[0], rate, first)


def chart(title: str, rates: Mapping[str, float]) -> str:
    """A bar for each, in an SVG that reads on a light or a dark page."""
    left, scale, shapes = (
        290,
        380 / max(rates.values()),
        [f'<text x="0" y="16" font-weight="600">{escape(title)}</text>'],
    )
    for place, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        top, fill = 32 + 28 * place, "#0072b2" if name.startswith("Forerun") else "#999"
        shapes += [
            f'<text x="{left - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{top}" width="{rate * scale:.0f}" height="20" fill="{fill}"/>',
            f'<text x="{left + rate * scale + 6:.0f}" y="{top + 15}">{rate:.1f}</text>',
        ]
    size, style = f'viewBox="0 0 720 {32 + 28 * len(rates)}" width="720"', 'style="font:14px sans-serif" fill="#777"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(shapes)}</svg>\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    parser.add_argument("--ids")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--speculate", default="off,auto")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--server", action="append", default=[], metavar="NAME=URL", help="speaks the OpenAI API")
    parser.add_argument("--openvino", nargs=3, metavar=("TARGET", "DRAFT", "LENGTHS"), help="two folders, and as 2,4")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()

    models = ModelStore(options.model, weights=options.weights)
    runners: dict[str, Callable[[str, int], Timed]] = {
        f"Forerun {decoder.name}": partial(run_forerun, decoder)
        for decoder in make_decoders(models, find_recipes(options.speculate.split(",")))
    }
    for name, url in (server.split("=", 1) for server in options.server):
        runners[name] = partial(run_server, url)
    if options.openvino:
        genai, (target, draft, lengths) = import_module("openvino_genai"), options.openvino
        pipeline = genai.LLMPipeline(target, "CPU", draft_model=genai.draft_model(draft, "CPU"))
        for length in lengths.split(","):
            runners[f"OpenVINO, {length} drafted"] = partial(run_openvino, pipeline, int(length))

    for run in runners.values():
        run("Name three colours.", 6)
    measurements: dict[str, list[Timed]] = {name: [] for name in runners}
    for question in load_questions(options.prompts, options.ids):
        for name, run in runners.items():
            measurements[name].append(run(question.text, options.max_tokens))
            print(f"{question.id} {name}: {measurements[name][-1].rate:.2f} tokens/s", flush=True)
    rates = {name: geometric_mean(measurement.rate for measurement in own) for name, own in measurements.items()}
    for name, own in measurements.items():
        wait = fmean(measurement.first_token_seconds for measurement in own)
        print(f"{name}: {rates[name]:.2f} tokens/s, first token in {wait:.2f} s")
    if options.chart:
        options.chart.write_text(chart(f"Tokens a second, {options.model}", rates))


if __name__ == "__main__":
    main()
