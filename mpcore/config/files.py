"""Config files: YAML with `extends`, and `key=value` overrides."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from mpcore.config.layout import expand_auto
from mpcore.config.run import Config
from mpcore.errors import ConfigError

Settings = dict[str, Any]

MAX_CONFIG_BYTES = 1 << 20
_NULLS = ("", "~", "null", "Null", "NULL")
# Merging two of these would give a blend or a scaling that nobody wrote.
_REPLACED_WHOLE = {("data", "train"), ("data", "valid"), ("model", "rope_scaling")}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert. YAML 1.1 would read `3e-4` as text, but `010` as 8."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_settings(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Settings:
    """The file merged over those that it extends, then the overrides. `Config.parse` validates the result."""
    settings = _read_file(Path(path), ())
    for override in overrides:
        settings = merge(settings, _parse_override(override))
    if settings.get("output_dir") is None:
        settings["output_dir"] = f"runs/{Path(path).stem}"
    return settings


def write_config(config: Config, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True), "utf-8")
    partial.replace(path)


def merge(base: Settings, changes: Settings, at: tuple[str, ...] = ()) -> Settings:
    merged = dict(base)
    for key, value in changes.items():
        here = (*at, key)
        whole = here in _REPLACED_WHOLE and not isinstance(value, _Dotted)
        old = expand_auto(base.get(key)) if here == ("parallel",) else base.get(key)
        if isinstance(value, dict) and isinstance(old, dict) and not whole:
            value = merge(old, value, here)
        merged[key] = value
    return merged


class _Dotted(dict[str, Any]):
    """One step of an override's path: it changes one key, never the whole mapping."""


def _read_file(path: Path, children: tuple[Path, ...]) -> Settings:
    if path.resolve() in children:
        raise ConfigError(f"{path} extends itself")
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than the {MAX_CONFIG_BYTES >> 20} MiB that a config may have")
    settings = _parse_yaml(text, str(path)) or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold keys with values, such as `train: {{steps: 10}}`")
    parent = settings.pop("extends", None)
    if parent is None:
        return settings
    if not isinstance(parent, str):
        raise ConfigError(f"{path}: extends takes one file name")
    return merge(_read_file(path.parent / parent, (*children, path.resolve())), settings)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = "\xa0" in ((error.problem_mark and error.problem_mark.buffer) or "")
        hint = "; it holds a no-break space, which YAML does not take for a space" if pasted else ""
        raise ConfigError(f"{origin}{line}: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{origin} is not UTF-8 text: {error.reason} at position {error.position}") from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None


def _parse_override(override: str) -> Settings:
    key, equals, text = override.partition("=")
    names = key.split(".")
    if not equals or not all(names):
        raise ConfigError(f"{override!r} is not an override; write key=value, as in parallel.tp=2")
    # Anything else is taken as typed, so a path may hold `#` or `: `.
    value = _parse_yaml(text, override) if text in _NULLS or text[0] in "[{'\"" else text
    for name in reversed(names[1:]):
        value = _Dotted({name: value})
    return {names[0]: value}
