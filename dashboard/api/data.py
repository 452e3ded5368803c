"""Uploads of `data`, in pieces, which can be taken up again after a break."""

from typing import Any

from django.http import HttpRequest
from ninja import Router, Schema, Status

from dashboard.accounts import rules
from dashboard.api.schemas import or_refusal
from scheduler_app.actions import datasets
from scheduler_app.errors import BadInput
from scheduler_app.protocol.manifest import PIECE

MAX_MANIFEST_BYTES = 128 << 20  # about three million files
BYTES = {"requestBody": {"content": {"application/octet-stream": {"schema": {"format": "binary"}}}}}
router = Router()


class Upload(Schema):
    digest: str
    lacking: list[int]


@router.post("", response=or_refusal(Upload), openapi_extra=BYTES)
def begin_upload(request: HttpRequest) -> Any:
    """Takes a manifest. Once no piece is `lacking`, `data` can name it as `NAME=upload:DIGEST`."""
    advice = "The data's list of files is over the limit of 128 MiB. Pack them into larger files."
    digest, lacking = datasets.begin_upload(_body(request, MAX_MANIFEST_BYTES, advice))
    return {"digest": digest, "lacking": lacking}


@router.put("/{digest}/{piece}", response=or_refusal(None, 204), openapi_extra=BYTES)
def upload_piece(request: HttpRequest, digest: str, piece: int) -> Any:
    """Pieces may come in any order, and more than once."""
    datasets.upload_piece(digest, piece, _body(request, PIECE, "A piece is over the limit of 4 MiB."))
    return Status(204, None)


def _body(request: HttpRequest, limit: int, refusal: str) -> bytes:
    rules.check_member(request.user)
    if len(body := request.read(limit + 1)) > limit:
        raise BadInput(refusal, "data")
    return body
