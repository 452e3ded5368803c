"""Reads settings from a request, within the limits."""

import json
from typing import Any, NoReturn

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest
from pydantic import ValidationError

from scheduler_app.errors import BadInput
from scheduler_app.spec.bundle import Label

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
TOO_LARGE = "The settings are over the limit of 1 MiB. Put data in the job's files."
TOO_DEEP = f"The settings are nested over the limit of {MAX_DEPTH} levels. Flatten them."


def text_of(request: HttpRequest, part: str) -> str | bytes:
    """A part of a multipart body, sent as text or as a file."""
    as_file = request.FILES.get(part)
    return as_file.read(MAX_BYTES + 1) if as_file else request.POST.get(part, "")


def label_from(text: str | bytes) -> Label | None:
    try:
        return Label.model_validate_json(text) if text else None
    except ValidationError as error:
        fault = error.errors()[0]
        raise BadInput(
            f"{'.'.join(['bundle', *map(str, fault['loc'])])}: {fault['msg']}.", "bundle"
        ) from None


def secrets_from(text: str | bytes) -> dict[str, Any]:
    try:
        return settings_from(text)
    except BadInput:
        raise BadInput('The secrets must be a JSON object, such as {"HF_TOKEN": "..."}.', "secrets") from None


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
