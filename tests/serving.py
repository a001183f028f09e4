"""Servers to test against: real processes, and the API over a model that says what it is told to."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from engines import add_requests, decoder_of, models_of, run_step, use_verifier
from prometheus_client.parser import text_string_to_metric_families
from tiny import END, Scripted, chain_of

from forerun import Engine, Sampling
from forerun.api.call import Caller, Service
from forerun.api.openai.routes import CHAT
from forerun.verifying.keyed import Keyed

HELLO = [{"role": "user", "content": "Hello"}]
SLOW = """
import time
from forerun.engine.loop import Loop
step = Loop.step
Loop.step = lambda *arguments, **options: (time.sleep(0.01), step(*arguments, **options))
"""


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    key: str = "none"

    def __post_init__(self):
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {self.key}"}, timeout=120)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)
        self.model = self.client.models.list().data[0].id

    def chat(self, messages=HELLO, **options):
        known = {"model": self.model, "max_tokens": 24, **options}
        own = {name: known.pop(name) for name in options if name in _EXTENSIONS}
        return self.client.chat.completions.create(messages=messages, **known, extra_body=own)

    def complete(self, prompt, **options):
        own = {name: options.pop(name) for name in list(options) if name in _EXTENSIONS}
        return self.client.completions.create(model=self.model, prompt=prompt, **options, extra_body=own)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until(self, name, value, **labels):
        deadline = time.monotonic() + 60
        while (found := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stayed at {found}"
            time.sleep(0.01)


_EXTENSIONS = {"top_k", "min_tokens", "ignore_eos", "regex", "cache_salt", "speculate", "chat_template_kwargs"}


@contextmanager
def serving(model, *arguments, key="none", environment=None, prelude=""):
    script = f"{prelude}\nfrom forerun.cli.main import main\nmain()"
    command = [sys.executable, "-c", script, "serve", "--model", model, "--port", "0", "--threads", "1", *arguments]
    log = Path(os.environ["FORERUN_CACHE"], f"{time.time_ns()}.log")
    with log.open("w") as errors, log.open() as output:
        process = subprocess.Popen(list(map(str, command)), stderr=errors, env=os.environ | (environment or {}))
        try:
            printed = ""
            while not (ready := re.search(r"Serving .* at (\S+)\n", printed := printed + output.read())):
                assert process.poll() is None, printed
                time.sleep(0.02)
            yield Server(ready[1], process, key)
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for member in (process, *family):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        assert prelude or "Traceback" not in output.read(), log.read_text()


def dictated_chat(folder, text, body, step=8):
    """The whole reply and the events, from a model that says `text` if its grammar lets it, `step` tokens a pass."""
    source = Scripted([])
    engine = Engine(folder, chain_of(source, step - 1) if step > 1 else "off")
    call, writer = CHAT.open(Service(decoder_of(engine), "model", Sampling()), {"messages": HELLO, **body}, Caller())
    (request,) = call.requests
    source.text = [*request.tokens, *models_of(engine).model.tokenizer.encode_all([text])[0], END]

    class Dictated(Keyed):
        def choose(self, tree, node, logits, sampler):
            token = source.text[sampler.position(tree.branches[node])]
            assert not sampler.constraint or sampler.constraint.allowed(tree.branches[node])[token], (
                "not in the grammar"
            )
            return token

    use_verifier(engine, Dictated())
    add_requests(engine, request)
    while not request.finished:
        run_step(engine)
    assert request.output, request.error
    events = chunks_so_far(call, writer)
    prompt = models_of(engine).model.tokenizer.decode(request.tokens[: request.prompt_length])
    return writer.whole(call.result()), events, prompt


def chunks_so_far(call, writer):
    return [*writer.opening(), *(chunk for event in call.events() for chunk in writer.chunks(event))]
