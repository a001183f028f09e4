"""Schemas that are within the limits on size, and hard for llguidance."""


def chain_of_references(length):
    """Flat, yet compiling it recurses once for each link."""
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def optional_properties(count):
    """8,000 take many seconds to compile."""
    return {"type": "object", "properties": {f"p{number}": {} for number in range(count)}}
