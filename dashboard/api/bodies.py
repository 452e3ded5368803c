"""Reads settings from a request, within the limits."""

import json
from typing import Any, NoReturn

from django.core.exceptions import RequestDataTooBig

from scheduler_app.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
TOO_LARGE = "The settings are over the limit of 1 MiB. Put data in the job's files."
TOO_DEEP = f"The settings are nested over the limit of {MAX_DEPTH} levels. Flatten them."


def settings_from(text: str | bytes) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise RequestDataTooBig
    try:
        given = json.loads(text.strip() or "{}", parse_constant=_refuse_constant)
    except RecursionError:
        raise BadInput(TOO_DEEP, "settings") from None
    except ValueError as error:
        raise BadInput(f"The settings are not JSON: {error}.", "settings") from None
    if not isinstance(given, dict):
        raise BadInput('The settings must be a JSON object, such as {"rounds": 20}.', "settings")
    _check_depth(given, MAX_DEPTH)
    return given


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def _check_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise BadInput(TOO_DEEP, "settings")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)
