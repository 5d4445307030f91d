"""An event loop on a virtual clock, in which several programs run as if each had its process.

The clock jumps to the next timer whenever no task can run, so a minute takes some milliseconds.
Sockets are in memory.
"""

import asyncio
import contextvars
from dataclasses import dataclass, field

import async_solipsism

_current = contextvars.ContextVar("process")


def _open_gate():
    gate = asyncio.Event()
    gate.set()
    return gate


@dataclass
class Host:
    """The surroundings of a process, which outlast it. Tests change them to make faults."""

    # While this is clear, its calls to discovery wait.
    reaches_discovery: asyncio.Event = field(default_factory=_open_gate)
    discovery_round_trip_secs: float = 0.001
    # Kubernetes discovery lists only a pod that is ready and has Dynamo's labels.
    is_ready: bool = True
    has_labels: bool = True
    # Answers whose last bytes still wait in the kernel for their clients.
    unread_answers: int = 0
    # While this is clear, no client takes any chunk but an answer's first few.
    clients_read: asyncio.Event = field(default_factory=_open_gate)


class Process:
    """Owns the tasks, servers and handlers of one program, so that they can end together."""

    def __init__(self, host=None):
        self.host = host or Host()
        self.tasks = set()
        self.signal_handlers = {}
        self.exception_handler = None
        # Called when it ends.
        self.closers = []
        self.has_ended = False
        self._context = contextvars.copy_context()
        self._context.run(_current.set, self)

    @staticmethod
    def current():
        """The test's own code belongs to a process too."""
        return _current.get(None) or asyncio.get_running_loop().test_process

    def start(self, coroutine):
        return self._context.run(asyncio.create_task, coroutine)

    def end(self):
        self.has_ended = True
        while self.closers:
            self.closers.pop()()
        for task in list(self.tasks):
            task.cancel()


class VirtualLoop(async_solipsism.EventLoop):
    def __init__(self):
        super().__init__()
        self.test_process = Process()
        self._idle_servers = {}
        # The source takes a time of 0 for "never".
        self.jump(1000)

    def jump(self, seconds):
        """No task runs meanwhile, as on a machine that is paused."""
        self._selector.clock.advance(seconds)

    def create_task(self, coroutine, **options):
        task = super().create_task(coroutine, **options)
        if process := _current.get(None):
            process.tasks.add(task)
            task.add_done_callback(process.tasks.discard)
            if process.has_ended:
                task.cancel()
        return task

    def run_in_executor(self, executor, function, *arguments):
        """A real loop gives a future, and not a coroutine."""
        return self.create_task(super().run_in_executor(executor, function, *arguments))

    async def create_server(self, *arguments, **options):
        """Each listening socket slows every turn of the loop, so it listens once it is called."""
        server = await super().create_server(*arguments, **options | {"start_serving": False})
        self._idle_servers[server.sockets[0].getsockname()[1]] = server
        Process.current().closers.append(server.close)
        return server

    async def create_connection(self, protocol_factory, host, port, **options):
        if (server := self._idle_servers.pop(port, None)) and server.sockets:
            await server.start_serving()
        return await super().create_connection(protocol_factory, host, port, **options)

    def add_signal_handler(self, number, callback, *arguments):
        Process.current().signal_handlers[number] = lambda: callback(*arguments)

    def set_exception_handler(self, handler):
        Process.current().exception_handler = handler

    def call_exception_handler(self, context):
        process = _current.get(self.test_process)
        if process.exception_handler:
            process.exception_handler(self, context)
        else:
            self.default_exception_handler(context)
