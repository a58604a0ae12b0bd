"""Reading a pickle without running anything that it names."""

import io
import pickle
from typing import Any


class Record:
    """Stands for an object of any class, or the result of any call: what it was called with, and its state."""

    name = ""  # the module and name that the pickle gave
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Record":
        record = super().__new__(cls)
        vars(record).update(args=args, items={}, appended=[])
        return record

    def __call__(self, *args: Any) -> "Record":
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)["items"][key] = value

    def append(self, value: Any) -> None:
        vars(self)["appended"].append(value)

    def __repr__(self) -> str:
        return f"<{self.name}>"


class _Dict(dict[Any, Any]):
    """An OrderedDict, which may carry attributes."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        full_name = f"{module}.{name}"
        if full_name not in self._classes:
            is_dict = full_name == "collections.OrderedDict"
            self._classes[full_name] = type("Record", (_Dict if is_dict else Record,), {"name": full_name})
        return self._classes[full_name]

    def persistent_load(self, identity: Any) -> Any:
        return identity


def loads(content: bytes) -> Any:
    """Built-in values as they are, and a `Record` for everything else."""
    return _Unpickler(content).load()
