"""Images, video and audio, which travel as URLs for the engine to fetch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sidecar.common import printable
from sidecar.openengine.handshake import EngineInfo, denies
from sidecar.openengine.v1 import generation_pb2 as pb
from sidecar.worker.engine_settings import EngineSettings
from sidecar.worker.translate.dynamo_request import DynamoRequest
from sidecar.worker.translate.errors import rejection

_MODALITIES = {
    "image_url": pb.MODALITY_IMAGE,
    "video_url": pb.MODALITY_VIDEO,
    "audio_url": pb.MODALITY_AUDIO,
}


def media_items(request: DynamoRequest, settings: EngineSettings) -> Iterator[pb.MediaItem]:
    by_kind = {kind: items for kind, items in (request.multi_modal_data or {}).items() if items}
    for kind in sorted(by_kind):
        _check_kind(kind, settings.engine, settings.config.enable_multimodal)
    for kind, position in _order(request, {kind: len(items) for kind, items in by_kind.items()}):
        item = by_kind[kind][position]
        media = _source(
            kind, item.get("Url") or item.get("RawUrl"), settings.config.allow_remote_media
        )
        media.modality = _MODALITIES[kind]
        uuids = (request.multi_modal_uuids or {}).get(kind, [])
        if position < len(uuids):
            media.uuid = uuids[position] or ""
        yield media


def _order(request: DynamoRequest, counts: Mapping[str, int]) -> list[tuple[str, int]]:
    """Each item's kind and its place among that kind, in the order of the prompt."""
    every = [(kind, position) for kind in sorted(counts) for position in range(counts[kind])]
    if request.multi_modal_order:
        order = [(place.modality, place.index) for place in request.multi_modal_order]
    elif len(counts) > 1:
        order = list(_order_in_chat(request.extra_args.messages or ()))
    else:
        return every
    if sorted(order) != every:
        raise rejection(
            "the frontend does not say in which order the media stand in the prompt",
            "send only one kind of media in a request",
        )
    return order


def _order_in_chat(messages: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, int]]:
    seen = dict.fromkeys(_MODALITIES, 0)
    for message in messages:
        parts = message.get("content")
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict) and (kind := str(part.get("type"))) in seen:
                yield kind, seen[kind]
                seen[kind] += 1


def _check_kind(kind: str, engine: EngineInfo, enabled: bool) -> None:
    if kind not in _MODALITIES:
        raise rejection(f"OpenEngine cannot express {printable(kind, 40)} input", "leave it out")
    if not enabled:
        raise rejection(f"{kind} input is off", "start the sidecar with --enable-multimodal")
    unlisted = engine.modalities is not None and kind.removesuffix("_url") not in engine.modalities
    if unlisted or denies(engine.model, "supports_multimodal"):
        raise rejection(f"the engine's model does not take {kind} input", "leave it out")


def _source(kind: str, url: object, allow_remote: bool) -> pb.MediaItem:
    if not isinstance(url, str):
        raise rejection(
            f"OpenEngine needs the URL of each {kind}",
            "send one, and turn off media decoding in the frontend",
        )
    if url.startswith("data:"):
        return pb.MediaItem(data_uri=url)
    if not allow_remote:
        raise rejection("this worker fetches no media", f"send the {kind} as a data URL")
    if url.startswith(("http://", "https://")):
        return pb.MediaItem(url=url)
    raise rejection(f"{kind} must be an http, https or data URL")
