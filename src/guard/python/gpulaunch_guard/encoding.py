"""Writes the guard's messages as JSON. The package's docstring explains why `json` is not imported."""

from __future__ import annotations

ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), ord('"'), ord("\\"))}


def json_line(message: object) -> bytes:
    # A file name that is not valid UTF-8 contains surrogates. They become question marks.
    return to_json(message).encode(errors="replace") + b"\n"


def to_json(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, str):
        return '"' + value.translate(ESCAPES) + '"'
    if isinstance(value, list):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(key)}:{to_json(item)}" for key, item in value.items()) + "}"
    raise TypeError(f"cannot write a {type(value).__name__} as JSON")
