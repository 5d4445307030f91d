"""`trtllm-sidecar fake-engine`: a stand-in OpenEngine server that needs no GPU."""

import argparse
import asyncio
import dataclasses
import signal
import sys
from contextlib import nullcontext

import uvloop

from sidecar.fake_engine import EngineOptions, FakeEngine, write_toy_model
from sidecar.fake_engine.admin import serve_admin

_SIGTERM_GRACE_SECS = 5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trtllm-sidecar fake-engine", description=__doc__)
    for option in dataclasses.fields(EngineOptions):
        flag = "--" + option.name.replace("_", "-")
        about = option.metadata["about"]
        if option.default is False:
            parser.add_argument(flag, action="store_true", help=about)
            continue
        parser.add_argument(
            flag,
            type=type(option.default),
            default=option.default,
            choices=option.metadata["choices"] or None,
            help=f"{about} (default: %(default)r)",
        )
    parser.set_defaults(port=50051)
    parser.add_argument(
        "--write-toy-model", metavar="DIR", help="write the scripted source's tokenizer and exit"
    )
    return parser


async def _serve(engine: FakeEngine) -> int:
    options = engine.options
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with engine:
        with serve_admin(engine, options.admin_port) if options.admin_port else nullcontext():
            print(f"fake engine listening on {engine.address}", flush=True)
            # After a fatal error, TensorRT-LLM 1.4 exits and TensorRT-LLM 1.3 keeps listening.
            endings = [stopping, engine.scheduler.crashed][: 1 + (options.generation == "1.4")]
            waits = [asyncio.create_task(ending.wait()) for ending in endings]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            await engine.stop(_SIGTERM_GRACE_SECS)
    return 0 if stopping.is_set() else 1


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = vars(parser.parse_args(argv))
    folder = arguments.pop("write_toy_model")
    try:
        options = EngineOptions(**arguments)
        if folder:
            write_toy_model(folder, options.scripted_vocab_size)
            return 0
        return uvloop.run(_serve(FakeEngine(options)))
    except ValueError as error:
        parser.error(str(error))
    except ImportError as error:
        parser.error(f"{error}; the cpu source needs `pip install 'trtllm-sidecar[cpu]'`")
    except (OSError, RuntimeError) as error:
        print(f"fake engine: {error}", file=sys.stderr)
        return 1
