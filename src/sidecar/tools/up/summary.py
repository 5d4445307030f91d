"""What `up` says of a plan before it starts it: the engines' settings, and what is unwise."""

from collections.abc import Iterator

from sidecar.common import Role
from sidecar.tools.up.commands import LOAD_FLAG, METRICS_FLAG, StackPlan


def _unlike_legs(plan: StackPlan) -> Iterator[str]:
    prefill = plan.workers[0]
    backends = {str(worker.settings.get("guided_decoding_backend")) for worker in plan.workers}
    if len(backends) > 1:
        yield (
            "prefill and decode differ in guided_decoding_backend, so constraints get a 400, and "
            "strict tools are not held to their schemas; give both the same"
        )
    elif prefill.role is Role.PREFILL and prefill.settings.args.hides_broken_constraints:
        yield (
            "a speculative prefill engine lets a broken constraint through. These decode workers "
            "try each first; behind the Rust sidecar, an engine would die"
        )


def summary(plan: StackPlan) -> Iterator[str]:
    first, *others = (list(worker.settings.describe()) for worker in plan.workers)
    shared = [line for line in first if all(line in other for other in others)]
    yield from (f"engine config: {line}" for line in shared)
    for worker in plan.workers:
        own = (line for line in worker.settings.describe() if line not in shared)
        yield from (f"engine config of {worker.name}: {line}" for line in own)
        gpus = f"GPU {','.join(worker.gpus)}, " if worker.gpus else ""
        ports = f"gRPC {worker.grpc_port}, metrics {worker.system_port}, probes {worker.probe_port}"
        yield f"{worker.name}: {gpus}{ports}"
    warnings = (warning for worker in plan.workers for warning in worker.settings.warnings())
    yield from (f"warning: {warning}" for warning in dict.fromkeys(warnings))
    lengths = {worker.role: worker.settings.get("max_seq_len") for worker in plan.workers}
    if lengths.get(Role.DECODE, 0) < lengths.get(Role.PREFILL, 0):
        yield (
            f"warning: max_seq_len is {lengths[Role.DECODE]} for decode and "
            f"{lengths[Role.PREFILL]} for prefill, so longer prompts are refused; raise decode's"
        )
    yield from (f"warning: {warning}" for warning in _unlike_legs(plan))
    has_events = any(worker.settings.events_asked_by for worker in plan.workers)
    if plan.launch.config.router_mode == "kv" and not has_events:
        yield "warning: with --router-mode kv alone, the router gets no KV events; use --kv-routing"
    gpus_taken = [gpu for worker in plan.workers for gpu in worker.gpus]
    if len(set(gpus_taken)) < len(gpus_taken):
        yield "engines share a GPU; give each a low kv_cache_config.free_gpu_memory_fraction"
    for flag, figures in ((LOAD_FLAG, "KV load"), (METRICS_FLAG, "metrics")):
        if flag not in plan.engine_flags:
            yield f"this engine has no {flag}, so it reports no {figures}"
