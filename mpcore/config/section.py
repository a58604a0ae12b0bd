"""What every section of a config shares: strict keys, numbers as people type them, and readable errors."""

import difflib
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from mpcore.errors import ConfigError


def _with_exponent(value: Any) -> Any:
    """Lets `1e4` stand for a whole number."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


Whole = Annotated[int, BeforeValidator(_with_exponent), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_with_exponent), Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(os.path.expanduser)]  # a shell leaves the ~ of `key=~/runs` alone


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validates plain values, and raises one `ConfigError` that names every mistake."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(cls._mistakes(error.errors())) from None

    @classmethod
    def check_given(cls, values: Any) -> None:
        """For values that will be completed later: refuses unknown keys, and values that are wrong by themselves."""
        try:
            cls.model_validate(values)
        except ValidationError as error:
            if mistakes := cls._mistakes(d for d in error.errors() if d["type"] not in ("missing", "value_error")):
                raise ConfigError(mistakes) from None

    @classmethod
    def _mistakes(cls, details: Iterable[ErrorDetails]) -> str:
        known = list(cls.dotted_keys())
        return "\n".join(_explain(each, known) for each in details if each["type"] != "default_factory_not_called")

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield name
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Section):
                    yield from (f"{name}.{key}" for key in kind.dotted_keys())


def _explain(detail: ErrorDetails, known: list[str]) -> str:
    key = ".".join(map(str, detail["loc"]))
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        misplaced = [other for other in known if other.rpartition(".")[2] == detail["loc"][-1]]
        guesses = misplaced or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        return f"{key}: unknown key" + (f"; did you mean {guesses[0]}?" if guesses else "")
    if detail["type"] == "missing":
        return f"{key}: required"
    if detail["type"] == "model_type":
        message = "expected keys with values"
    if detail["type"] == "tuple_type":
        message = "expected a list in brackets"
    given = "" if isinstance(detail["input"], Mapping) else f" (got {reprlib.repr(detail['input'])})"
    return f"{key}: {message}{given}" if key else message
