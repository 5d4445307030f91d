"""Dynamo's HTTP frontend: running it from the runtime package alone, and asking one."""

from collections.abc import Mapping
from typing import Any

from dynamo import llm

from sidecar.common.network import FetchFailed, fetch_json
from sidecar.dynamo_io.errors import typed_errors
from sidecar.dynamo_io.offers import ROUTER_MODES
from sidecar.dynamo_io.runtime import Runtime


def router_config(mode: str, options: Mapping[str, Any], **kv_options: Any) -> llm.RouterConfig:
    kv = llm.KvRouterConfig(**kv_options) if mode == "kv" else None
    return llm.RouterConfig(getattr(llm.RouterMode, ROUTER_MODES[mode]), kv, **options)


async def serve_frontend(runtime: Runtime, host: str, port: int, **options: Any) -> None:
    entrypoint = llm.EntrypointArgs(
        llm.EngineType.Dynamic, http_host=host, http_port=port, **options
    )
    with typed_errors():
        engine = await llm.make_engine(runtime.native, entrypoint)
        await llm.run_input(runtime.native, "http", engine)


def listed_models(url: str) -> list[str]:
    match fetch_json(f"{url}/v1/models"):
        case {"data": list(models)} if all(isinstance(model, dict) for model in models):
            return [str(model.get("id")) for model in models]
    raise FetchFailed("the reply is no list of models")


def listed_endpoints(url: str) -> set[str]:
    """Those on which it sees workers. From 1.7 on, it names them only when asked to."""
    match fetch_json(f"{url}/health?instances=true"):
        case {"endpoints": list(paths)}:
            return {str(path).removeprefix("dyn://") for path in paths if str(path).count(".") == 2}
    raise FetchFailed("the reply lists no endpoints")
