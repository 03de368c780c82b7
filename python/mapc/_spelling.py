"""Messages name options as the command spells them. Here they get the spelling of Python's arguments."""

import re

_RENAMED = {"from": "source", "axis": "axes", "from-axis": "from_axes"}
_SWITCHES = {"dequantize", "distributed", "dry-run", "force", "optimizer", "reverse"}
_TABLES = {"set", "from-set", "axis", "from-axis"}
_LISTS = {"drop", "fill", "keep", "keep-dtype", "maps"}
_TEXTS = {"adapter-name", "base", "device", "dtype", "format", "from", "lora", "quantize", "replicas", "select", "to"}
_OTHERS = {
    *("adapter-config", "atol", "config", "map", "max-shard-size", "memory", "quantize-like", "rtol", "threads"),
    *("timeout", "weights", "tp", "pp", "ep", "vp", "etp", "from-tp", "from-pp", "from-ep", "from-etp"),
}
_OPTIONS = _SWITCHES | _TABLES | _LISTS | _TEXTS | _OTHERS
# After an option, these go on with the sentence and are not its value.
_PROSE = {"a", "and", "can", "changes", "checks", "does", "for", "has", "is", "may", "names", "or", "takes", "with"}

# A whole command in backquotes is meant for the shell, and stays as it is.
_MENTION = re.compile(
    r"""`mapc[ ][^`]*`
    | (?<![^\s(`]) --(?P<option>[a-z][a-z-]*[a-z]) (?![\w/-])
      (?:[ ](?P<value>'[^']*' | \.(?=`) | \w(?:[^\s,;`)]*[^\s,;:`)])?))?""",
    re.VERBOSE,
)


def in_python(message: str) -> str:
    """`add --from hf` becomes `add source="hf"`."""
    return _MENTION.sub(_respell, message).replace(" with -o", " with `output`")


def _respell(mention: re.Match[str]) -> str:
    option, value = mention["option"], mention["value"]
    if option not in _OPTIONS:
        return mention[0]
    name = _RENAMED.get(option, option.replace("-", "_"))
    literal = None if value is None or option in _SWITCHES else _literal(option, value)
    if literal is not None:
        return f"{name}={literal}"
    rest = "" if value is None else f" {value}"
    return f"{name}=True{rest}" if option in _SWITCHES else f"`{name}`{rest}"


def _literal(option: str, value: str) -> str | None:
    """Nothing, if `value` is only the next word of the sentence."""
    if option in _TABLES:
        key, equals, setting = value.partition("=")
        return f'{{"{key}": {_scalar(setting)}}}' if equals else None
    if value.startswith("'"):
        return f'["{value[1:-1]}"]' if option in _LISTS else f'"{value[1:-1]}"'
    if value.isupper() or value.isdigit():
        return value
    return f'"{value}"' if option in _TEXTS and value not in _PROSE else None


def _scalar(text: str) -> str:
    if text.isupper() or re.fullmatch(r"-?[\d.]+(e-?\d+)?", text):
        return text
    return {"true": "True", "false": "False", "null": "None"}.get(text, f'"{text}"')
