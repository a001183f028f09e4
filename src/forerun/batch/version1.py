"""Reads answers of format version 1, whose one key stood for the whole row, the model's name and the options."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.api.request import Json
from forerun.batch.calls import new_batch_id
from forerun.batch.job import Job
from forerun.prompts.rows import Row


def version1_settings(model: str, weights: str, chosen: Mapping[str, Any], system: str | None, raw: bool) -> object:
    """From the command's options."""
    name = str(Path(model).resolve()) if Path(model).exists() else model
    return [name, weights, chosen, system, raw]


def current_keys(job: Job) -> dict[str, str]:
    """From each row's key in version 1 to its key today."""
    settings = json.dumps(job.version1_settings, sort_keys=True)
    texts = (settings + json.dumps(_all_fields(row), sort_keys=True) for row in job.rows)
    return {hashlib.sha256(text.encode()).hexdigest()[:16]: key for text, key in zip(texts, job.keys, strict=True)}


def _all_fields(row: Row) -> Json:
    """Every column without a heading had the name ""."""
    unused = {"" if name.startswith("column ") else name: value for name, value in row.unused.items()}
    return unused | row.fields


def upgraded(line: Json) -> Json:
    """A reply in OpenAI's format had no id."""
    return {"id": new_batch_id()} | line if line.get("response") else line
