"""Reads the configuration files of InjectTF2."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from ..errors import check_choice, check_integer, check_probability, listing

_KEYS = ("layer_name", "fault_type", "bit_flip_type", "bit_number", "probability")
# InjectTF2 knows only float32.
_HIGHEST_BIT = 31


class InjectTF2Options(dict[str, Any]):
    """Keyword arguments for `run_campaign`. The file's probability is `p`, for networks and gates."""

    def __init__(self, options: dict[str, Any], p: float) -> None:
        super().__init__(options)
        self.p = p


class _TextLoader(yaml.BaseLoader):  # type: ignore[misc]
    """Keeps every value as text, since YAML would read 1e-3 as a word and a layer named 010 as eight."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        repeated = {key for key in keys if keys.count(key) > 1}
        if repeated:
            raise ValueError(f"{listing(sorted(repeated))} is given more than once.")
        return super().construct_mapping(node, deep)


def injecttf2_options(path: str | PathLike[str]) -> InjectTF2Options:
    """The campaign that an InjectTF2 file describes: `run_campaign(subject, **options)` and `options.p`.

    Args:
        path: Of the YAML file, which has one `inject_layer` section.
    """
    try:
        document = _section(yaml.load(Path(path).read_bytes(), _TextLoader), ["inject_layer"], optional=())
        layer = _section(document["inject_layer"], _KEYS, optional=["bit_number"])
        nested = [key for key, value in layer.items() if not isinstance(value, str)]
        if nested:
            raise ValueError(f"{nested[0]} takes a single value.")
        check_choice("fault_type", layer["fault_type"], ["BitFlip"])
        check_choice("bit_flip_type", layer["bit_flip_type"], ["RandomBit", "SpecificBit"])
        bit = None
        if layer["bit_flip_type"] == "SpecificBit":
            bit = check_integer("bit_number", _number(layer, "bit_number", int), 0, _HIGHEST_BIT)
        p = check_probability("probability", _number(layer, "probability", float))
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    options = {"sites": layer["layer_name"], "target": "activations", "fault": "flip", "bits": bit}
    return InjectTF2Options(options, p)


def _section(value: Any, keys: Collection[str], optional: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"Expected the keys {listing(keys)}, each followed by a colon and a space.")
    for key in value:
        check_choice("key", key, keys)
    missing = [key for key in keys if key not in value and key not in optional]
    if missing:
        raise ValueError(f"{listing(missing)} is missing.")
    return value


def _number(section: dict[str, Any], key: str, kind: type[int] | type[float]) -> float:
    try:
        return kind(section.get(key, ""))
    except ValueError:
        example = "31" if kind is int else "0.01"
        raise ValueError(f"{key} needs a number such as {example}, not {section.get(key, '')!r}.") from None
