"""Races the PyTorch back end against transformers' plain and assisted generation. Greedy, prompt included."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import soundfile
import transformers

from forerun import Engine, Sampling, transformers_generate
from forerun.bench.prompts import load_questions

_WHISPER_OPENING = 3  # the language, the task and "no timestamps", which Forerun counts as output


class Peer:
    def __init__(self, model: str, draft: str, max_tokens: int) -> None:
        config = transformers.AutoConfig.from_pretrained(model)
        self.takes_sound = config.model_type == "whisper"
        self._max_tokens = max_tokens
        kind = "SpeechSeq2Seq" if self.takes_sound else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
        self._model = load(model)
        self.draft = load(draft)
        self._processor = transformers.AutoProcessor.from_pretrained(model)

    def run(self, prompt: Any, **options: Any) -> str:
        if self.takes_sound:
            samples, rate = soundfile.read(prompt)
            inputs = self._processor(samples, sampling_rate=rate, return_tensors="pt")
            options |= {"language": "en", "task": "transcribe"}  # without these it runs the encoder twice
        else:
            inputs = self._processor(prompt, return_tensors="pt")
        (tokens,) = self._model.generate(**inputs, max_new_tokens=self._max_tokens, do_sample=False, **options)
        generated = tokens if self._model.config.is_encoder_decoder else tokens[inputs["input_ids"].shape[1] :]
        return str(self._processor.decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def run_forerun(engine: Engine, count: int, prompt: Any) -> str:
    return engine.generate(prompt, Sampling(temperature=0, max_tokens=count)).text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("prompts", type=Path, nargs="+", help="in Spec-Bench's format, or English at 16 kHz")
    parser.add_argument("--ids")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    peer = Peer(options.model, options.draft, options.max_tokens)
    count = options.max_tokens + (_WHISPER_OPENING if peer.takes_sound else 0)
    runners: dict[str, Callable[[Any], str]] = {
        "transformers": peer.run,
        "transformers, assisted": partial(peer.run, assistant_model=peer.draft),
        "transformers_generate": partial(peer.run, custom_generate=transformers_generate, draft=options.draft),
        "Forerun off": partial(run_forerun, Engine(options.model, "off", backend="torch"), count),
        "Forerun auto": partial(run_forerun, Engine(options.model, draft=options.draft, backend="torch"), count),
    }
    if peer.takes_sound:
        warming, *prompts = options.prompts
    else:
        warming = "Name three colours."
        prompts = [question.text for question in load_questions(options.prompts[0], options.ids)]
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    same = dict.fromkeys(runners, 0)
    for run in runners.values():
        run(warming)
    for prompt in prompts:
        answers = []
        for name, run in runners.items():
            start = time.perf_counter()
            answers.append(run(prompt).strip())
            seconds[name].append(time.perf_counter() - start)
            same[name] += answers[-1] == answers[0]
    for name, timings in seconds.items():
        print(f"{name}: {geometric_mean(timings):.3f} s a prompt, same text {same[name]}/{len(timings)}")


if __name__ == "__main__":
    main()
