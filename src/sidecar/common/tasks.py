"""The only ways to start a task, so that none dies unnoticed, and to wait for a condition."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from sidecar.common import FAST_POLL_SECS

T = TypeVar("T")
_DEAD_TASK = "dead_task"


async def run_together(*work: Awaitable[object]) -> None:
    """Until all have returned, or one has raised."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def run_until_one_ends(*work: Awaitable[object]) -> None:
    tasks = list(map(asyncio.ensure_future, work))
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()


def spawn(work: Awaitable[T]) -> "asyncio.Future[T]":
    """For a task that outlives its caller. If it raises, so does `watch_spawned`."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(_report_death)
    return task


async def wait_until(
    condition: Callable[[], object],
    seconds: float | None = None,
    changed: asyncio.Event | float = FAST_POLL_SECS,
) -> bool:
    """Looks again whenever `changed` is set. For what cannot tell us of a change, as Dynamo
    cannot, that is the time between two looks. The condition may be a coroutine function."""

    async def wait() -> bool:
        while not await _result_of(condition):
            if isinstance(changed, asyncio.Event):
                await changed.wait()
                changed.clear()
            else:
                await asyncio.sleep(changed)
        return True

    with suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(wait(), seconds)
    return False


async def every(seconds: float, *steps: Callable[[], object]) -> None:
    """Runs the steps now and after each pause, until cancelled. They may be coroutine functions."""
    while True:
        for step in steps:
            await _result_of(step)
        await asyncio.sleep(seconds)


async def _result_of(function: Callable[[], object]) -> object:
    result = function()
    return await result if isinstance(result, Awaitable) else result


async def cancel_all(tasks: Collection["asyncio.Future[Any]"]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


async def watch_spawned() -> None:
    loop = asyncio.get_running_loop()
    death: asyncio.Future[None] = loop.create_future()

    def handle(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if _DEAD_TASK in context and not death.done():
            death.set_exception(context["exception"])
        else:
            loop.default_exception_handler(context)

    loop.set_exception_handler(handle)
    await death


def _report_death(task: "asyncio.Future[Any]") -> None:
    if not task.cancelled() and (error := task.exception()):
        context = {"message": "a task has died", "exception": error, _DEAD_TASK: True}
        task.get_loop().call_exception_handler(context)
