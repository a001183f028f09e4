"""JSON in and out. Python's parser and encoder hold up every thread until they return, so each call is kept short."""

import json

from forerun.api import limits
from forerun.api.errors import ApiError
from forerun.api.json_counts import FIELD_MARKS, VALUE_MARKS, count_marks, outside_strings

_BYTES_PER_VALUE = 100  # of a small Python object and the slot that holds it
_ITEMS_AT_ONCE = 64  # about a millisecond's work, at 20 log-probabilities an item


def parse_body(data: bytes) -> object:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_counts(text.encode(errors="surrogatepass"))
        return json.loads(text)
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


def parsed_bytes(data: bytes) -> int:
    """About how much memory a body that is within the limits takes once it is parsed."""
    return len(data) + _BYTES_PER_VALUE * min(count_marks(data, VALUE_MARKS), limits.BODY_VALUES)


def encode_in_slices(value: object) -> str:
    """The same as `json.dumps`, for a reply that may have a million log-probabilities."""
    if isinstance(value, dict):
        fields = (f"{json.dumps(name)}: {_encode_field(name, member)}" for name, member in value.items())
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list):
        slices = (value[start : start + _ITEMS_AT_ONCE] for start in range(0, len(value), _ITEMS_AT_ONCE))
        return "[" + ", ".join(json.dumps(items)[1:-1] for items in slices) + "]"
    return json.dumps(value)


def _encode_field(name: str, value: object) -> str:
    if name == "choices" and isinstance(value, list):  # the one list whose items hold long lists
        return "[" + ", ".join(map(encode_in_slices, value)) + "]"
    return encode_in_slices(value)


def _check_counts(data: bytes) -> None:
    if len(data) <= limits.BODY_FIELDS:
        return
    structure = outside_strings(data)
    if count_marks(structure, FIELD_MARKS) > limits.BODY_FIELDS:
        message = f"the body has more than {limits.BODY_FIELDS:,} fields, objects and arrays: send less"
        raise ApiError(message, status=413)
    if count_marks(structure, VALUE_MARKS) > limits.BODY_VALUES:
        raise ApiError(f"the body has more than {limits.BODY_VALUES:,} values: send less", status=413)
