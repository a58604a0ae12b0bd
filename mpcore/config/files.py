"""Config files: YAML with `extends`, and `key=value` overrides."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from mpcore.config.layout import expand_auto
from mpcore.config.run import Config
from mpcore.errors import ConfigError

Settings = dict[str, Any]

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_VALUES = 100_000  # with aliases written out: a few lines of them can stand for billions
MAX_EXTENDS = 32
_SHIPPED = Path(__file__).parents[1] / "configs"
_NULLS = ("", "~", "null", "Null", "NULL")
# Merging two of these would give a blend or a scaling that nobody wrote.
_REPLACED_WHOLE = {("data", "train"), ("data", "valid"), ("model", "rope_scaling")}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert. YAML 1.1 would read `3e-4` as text, but `010` as 8."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    yaml_constructors: ClassVar = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
    } | {f"tag:yaml.org,2002:{kind}": yaml.SafeLoader.construct_yaml_str for kind in ("int", "float", "bool")}

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]
        for each in nodes:
            if isinstance(each, yaml.ScalarNode):
                if "\0" in each.value:
                    raise yaml.MarkedYAMLError(problem="a value holds a NUL", problem_mark=each.start_mark)
            else:
                nodes += chain.from_iterable(each.value) if isinstance(each, yaml.MappingNode) else each.value
            if len(nodes) > MAX_CONFIG_VALUES:
                raise yaml.MarkedYAMLError(problem=f"more than the {MAX_CONFIG_VALUES:,} values that a config may have")
        return super().construct_document(node)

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
    settings = _read_file(_locate(os.fspath(path), Path()), ())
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


def _locate(name: str, folder: Path) -> Path:
    """A shipped config goes by its bare name, unless there is a file of that name."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
    return _SHIPPED / f"{name}.yaml" if name in _shipped_names() and not path.is_file() else path


def _shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def _read_file(path: Path, children: tuple[Path, ...]) -> Settings:
    resolved = Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
    if resolved in children:
        raise ConfigError(f"{path} extends itself")
    if len(children) > MAX_EXTENDS:
        raise ConfigError(f"{children[0]} extends a chain of more than {MAX_EXTENDS} files")
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        shipped = ", ".join(_shipped_names())
        raise ConfigError(f"cannot read the config {path}: {error.strerror}. mpcore comes with {shipped}") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than the {MAX_CONFIG_BYTES >> 20} MiB that a config may have")
    settings = _parse_yaml(text, str(path)) or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold keys with values, such as `train: {{steps: 10}}`")
    if dotted := next((key for key in settings if "." in str(key)), None):
        section, _, rest = dotted.partition(".")
        raise ConfigError(f"{path}: {dotted} is how an override is written; in a file, indent {rest} under {section}")
    parent = settings.pop("extends", None)
    if parent is None:
        return settings
    if not isinstance(parent, str):
        raise ConfigError(f"{path}: extends takes one file name")
    return merge(_read_file(_locate(parent, path.parent), (*children, resolved)), settings)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = "\xa0" in ((error.problem_mark and error.problem_mark.buffer) or "")
        hint = "; it holds a no-break space, which YAML does not take for a space" if pasted else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{origin}{line}: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{origin} is not UTF-8 text: {error.reason} at position {error.position}") from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None


def _parse_override(override: str) -> Settings:
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names):
        raise ConfigError(f"{override!r} is not an override; write key=value, as in parallel.tp=2")
    # Anything else is taken as typed, so a path may hold `#` or `: `.
    value = _parse_yaml(text, override) if text in _NULLS or text[0] in "[{'\"" else text
    for name in reversed(names[1:]):
        value = _Dotted({name: value})
    return {names[0]: value}
