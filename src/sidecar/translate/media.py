"""Images, video and audio, which travel as URLs for the engine to fetch."""

from collections.abc import Iterator

from sidecar.openengine.info import EngineInfo, denies
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.text import printable
from sidecar.translate.dynamo_request import DynamoRequest
from sidecar.translate.errors import rejection

_MODALITIES = {
    "image_url": pb.MODALITY_IMAGE,
    "video_url": pb.MODALITY_VIDEO,
    "audio_url": pb.MODALITY_AUDIO,
}


def media_items(
    request: DynamoRequest, engine: EngineInfo, *, enabled: bool
) -> Iterator[pb.MediaItem]:
    # The frontend's map has no fixed order, and both legs of a handoff must agree.
    for kind, items in sorted((request.multi_modal_data or {}).items()):
        if items:
            _check_kind(kind, engine, enabled)
        uuids = (request.multi_modal_uuids or {}).get(kind, [])
        for position, item in enumerate(items):
            media = _source(kind, item.get("Url"))
            media.modality = _MODALITIES[kind]
            if position < len(uuids):
                media.uuid = uuids[position] or ""
            yield media


def _check_kind(kind: str, engine: EngineInfo, enabled: bool) -> None:
    if kind not in _MODALITIES:
        raise rejection(f"OpenEngine cannot express {printable(kind, 40)} input; leave it out")
    if not enabled:
        raise rejection(f"{kind} input is off; start the sidecar with --enable-multimodal")
    unlisted = engine.modalities is not None and kind.removesuffix("_url") not in engine.modalities
    if unlisted or denies(engine.model, "supports_multimodal"):
        raise rejection(f"the engine's model does not take {kind} input; leave it out")


def _source(kind: str, url: object) -> pb.MediaItem:
    if not isinstance(url, str):
        raise rejection(
            f"OpenEngine needs the URL of each {kind}; send one, "
            "and turn off media decoding in the frontend"
        )
    if url.startswith("data:"):
        return pb.MediaItem(data_uri=url)
    if url.startswith(("http://", "https://")):
        return pb.MediaItem(url=url)
    raise rejection(f"{kind} must be an http, https or data URL")
