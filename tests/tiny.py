"""Tiny random models, written by transformers, and scripted sources of guesses."""

import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from forerun import Recipe, Sampling
from forerun.backends.base import Rows
from forerun.drafting.base import Guesses, Outcome, Source, Step
from forerun.sampling.sampler import Sampler

transformers.logging.disable_progress_bar()

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 256
VOCABULARY = 258
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}<s>a:"

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1, 1.5, 3], "long_factor": [9, 9, 9]}
_GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 20, "sliding_window": 16}
_LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
_GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 3}
# A name, the family, and its settings.
FAMILIES = {
    "Llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "Llama 3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **_LLAMA3}}),
    "Mistral": ("mistral", {"sliding_window": 16}),
    "Qwen2": ("qwen2", {}),
    "Qwen2 with windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "Qwen3": ("qwen3", {"head_dim": 40}),
    "Qwen3 with YaRN": ("qwen3", {"head_dim": 32, "rope_parameters": _YARN}),
    "Phi-3": ("phi3", {"sliding_window": 33, "original_max_position_embeddings": 512}),
    "Phi-3 with LongRoPE": (
        "phi3",
        {"rope_parameters": _LONG, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 256},
    ),
    "Gemma 2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 6.0}),
    "Gemma 3": ("gemma3_text", {**_GEMMA, "num_hidden_layers": 6, "rope_parameters": _LINEAR}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 4}),
    "Granite": ("granite", _GRANITE),
}


def of_family(tiny, name, **arguments):
    family, settings = FAMILIES[name]
    return tiny(family=family, settings=json.dumps(settings), **arguments)


def byte_tokenizer():
    """Token i is byte i."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    vocabulary = {chr(byte): byte for byte in plain} | {chr(256 + rank): byte for rank, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    return tokenizer


def write_model(
    folder, seed=0, noise=0.0, dtype="float32", shard="1GB", rope=None, family="llama", settings="{}", **shape
):
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.25,
        "eos_token_id": END,
    }
    if rope:
        defaults["rope_parameters"] = json.loads(rope)
    torch.manual_seed(seed)
    if family != "llama":
        defaults |= {"pad_token_id": None, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **defaults | shape | json.loads(settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weights in model.parameters():
            if weights.ndim == 1:
                weights += 0.2 * torch.randn_like(weights)
        for weights in model.parameters():
            weights += noise * weights.std() * torch.randn_like(weights)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))


def altered(folder, destination, filename="config.json", **changes):
    copy = shutil.copytree(folder, destination / "altered")
    (copy / filename).write_text(json.dumps(json.loads((copy / filename).read_text()) | changes))
    return copy


def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def chain_logits(backend, tokens):
    cache = backend.open(())
    ((logits, _),) = backend.forward([Rows(cache, tokens, range(-1, len(tokens) - 1), len(tokens))])
    backend.close(cache)
    return logits


def result(output):
    """All that must not depend on how the text was made."""
    return output.token_ids, output.text, output.finish_reason, output.logprobs


class Scripted(Source):
    """Guesses the tokens of `text`, except at the depths in `wrong_at`."""

    name = "scripted"

    def __init__(self, text, wrong_at=(), chance=0.9):
        self.text, self.wrong_at, self.chance = text, wrong_at, chance
        self.calls = 0

    def guess(self, queries, count):
        self.calls += 1
        answers = []
        for request, branch in queries:
            token = self.text[min(len(request.tokens) + len(branch), len(self.text) - 1)]
            answers.append(Guesses([(token + (len(branch) in self.wrong_at)) % VOCABULARY], [self.chance]))
        return answers


ALWAYS = range(1000)


def chain_of(source, length=8, verifier="keyed"):
    return Recipe(drafter={"part": "chain", "length": length, "sources": [source]}, verifier=verifier)


class Text:
    """A request as drafters see it, with no engine behind it."""

    end_tokens = frozenset([END])
    owner, prediction, siblings, attachment, cache = "", None, (), None, None

    def __init__(self, tokens, depth_limit=64, node_limit=256, temperature=0, **sampling):
        self.tokens, self.prompt_length, self.longest = list(tokens), len(tokens), 10**5
        self.depth_limit, self.node_limit = depth_limit, node_limit
        self.sampler = Sampler(Sampling(temperature=temperature, **sampling), self.tokens, VOCABULARY, ())


def step_of(tokens, said, tree, logits):
    return Step([Outcome(Text([*tokens, *said]), tree, logits, len(tokens))], 1.0, 0.0)
