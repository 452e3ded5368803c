"""A job's own parameters, and how a value given for one is read."""

import ast
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from scheduler_app.errors import BadInput

ParameterType = Literal["int", "float", "bool", "str", "literal"]
STRICT_NUMBERS = ConfigDict(allow_inf_nan=False)
SCALARS: dict[str, tuple[TypeAdapter[Any], str]] = {
    "int": (TypeAdapter(int), "a whole number (to allow fractions, write its default with a point)"),
    "float": (TypeAdapter(float, config=STRICT_NUMBERS), "a number, such as 0.01"),
    "bool": (TypeAdapter(bool), "true or false"),
    "str": (TypeAdapter(str, config=ConfigDict(coerce_numbers_to_str=True)), "text"),
}
WORDS = {"true": True, "false": False, "null": None, "none": None}


class Parameter(BaseModel):
    name: str
    type: ParameterType = "literal"
    required: bool = False
    default: Any = None
    computed: str | None = None  # the source of a default that only running the job can tell

    def read(self, value: Any) -> Any:
        if self.type == "literal":
            return self._read_literal(value)
        optional = self.default is None and not self.required
        if optional and (value is None or value == "None"):
            return None
        adapter, wanted = SCALARS[self.type]
        try:
            return adapter.validate_python(value)
        except ValidationError:
            raise self._refusal(value, wanted) from None

    def _read_literal(self, value: Any) -> Any:
        if isinstance(value, str):
            try:
                value = ast.literal_eval(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return WORDS.get(value.strip().lower(), value)
        try:
            return as_json(value)
        except (TypeError, ValueError):
            raise self._refusal(value, "finite numbers, text, or lists and mappings of them") from None

    def _refusal(self, value: Any, wanted: str) -> BadInput:
        return BadInput(f"{self.name} cannot be {value!r:.80}: it takes {wanted}.", f"params.{self.name}")


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, allow_nan=False))
