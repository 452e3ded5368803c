"""A job's own parameters, and how a value given for one is read."""

import ast
import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter

from scheduler_app.errors import BadInput


def whole_number(given: Any) -> Any:
    """Reads 1e5. Refuses 10.000, which pydantic would take for ten, and half of the world for thousands."""
    text = given.strip() if isinstance(given, str) else ""
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise ValueError("that is ambiguous. Write a whole number with no point")
    return Decimal(text) if re.fullmatch(r"\d{1,9}(\.\d{1,9})?[eE]\+?0?\d", text) else given


ParameterType = Literal["int", "float", "bool", "str", "literal", "argument"]
STRICT_NUMBERS = ConfigDict(allow_inf_nan=False)
SCALARS: dict[str, tuple[TypeAdapter[Any], str]] = {
    "int": (
        TypeAdapter(Annotated[int, BeforeValidator(whole_number)]),
        "a whole number (to allow fractions, write its default with a point)",
    ),
    "float": (TypeAdapter(float, config=STRICT_NUMBERS), "a number, such as 0.01"),
    "bool": (TypeAdapter(bool), "true or false"),
    "str": (TypeAdapter(str, config=ConfigDict(coerce_numbers_to_str=True)), "text"),
}
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?(e-\d\d?)?")
WORDS = {"true": True, "false": False, "null": None, "none": None}


class Parameter(BaseModel):
    name: str
    type: ParameterType = "literal"
    required: bool = False
    default: Any = None
    computed: str | None = None  # This is the source code of a default that only running the job can tell.
    # Where functions differ, this has each one's default, or its source code if it is computed.
    defaults: dict[str, Any] = {}
    unused: str = ""  # This says why a value for it would have no effect.

    @property
    def written_default(self) -> Any:
        return self.computed or self.default

    def read(self, value: Any) -> Any:
        if self.type == "literal":
            return self._read_literal(value)
        if self.type == "argument":
            return self._read_argument(value)
        optional = self.default is None and not self.required
        if optional and (value is None or value in ("None", "none", "null")):
            return None
        adapter, wanted = SCALARS[self.type]
        try:
            return as_json(adapter.validate_python(value))
        except ValueError:
            raise self._refusal(value, wanted) from None

    def _read_literal(self, value: Any) -> Any:
        if isinstance(value, str):
            if DECIMAL_COMMA.fullmatch(value.strip()) and not isinstance(self.default, list):
                raise self._refusal(value, "a number with a point and no comma, a [list] or 'quoted text'")
            try:
                value = ast.literal_eval(value.strip())
            except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
                value = WORDS.get(value.strip().lower(), value)
        try:
            return as_json(value)
        except (TypeError, ValueError):
            raise self._refusal(value, "finite numbers, text, or lists and mappings of them") from None

    def _read_argument(self, value: Any) -> Any:
        """A script gets text. It is stored as a number only where that cannot change it, as 3.10 would."""
        if not isinstance(value, str | int | float):
            raise self._refusal(value, "one word or number")
        try:
            number = (
                as_json(json.loads(value))
                if isinstance(value, str) and PLAIN_NUMBER.fullmatch(value)
                else None
            )
            return (
                number
                if number is not None and (str(number) == value or "e" in str(value))
                else as_json(value)
            )
        except ValueError:
            raise self._refusal(value, "text or a finite number") from None

    def _refusal(self, value: Any, wanted: str) -> BadInput:
        return BadInput(f"{self.name} cannot be {shown(value)}: it takes {wanted}.", f"params.{self.name}")


def shown(value: Any) -> str:
    """Writes a value for a refusal, even a number of over 4,300 digits, which Python will not print."""
    try:
        return repr(value)[:80]
    except ValueError:
        return "so large a number"


def as_json(value: Any) -> Any:
    """Raises ValueError or TypeError for what a database would not store."""
    text = json.dumps(value, allow_nan=False, ensure_ascii=False)
    if "\\u0000" in text.replace("\\\\", ""):
        raise ValueError("text must hold no NUL character")
    return json.loads(text.encode())
