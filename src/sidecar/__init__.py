"""Makes a stock trtllm-serve an NVIDIA Dynamo worker.

Discovery and the request and event planes are Dynamo's own. The sidecar never imports
`tensorrt_llm` or `torch`. A package imports only those below it, which `lint-imports` holds:

    cli                       one file for each command
    tools, evaluation         what an operator runs: up, doctor, status, cordon and check-model
    worker                    the serving process, and nothing else
    dynamo_io, openengine     all that knows Dynamo's API; all that knows gRPC
    common

`fake_engine` shares only the generated messages with the rest, so that one mistake cannot hide on
both sides.

The code keeps these rules:

- Limits and features come from the engine's own report, never from a version number. Where the
  engine does not say, a request is tried.
- A request option reaches the engine or is refused by name.
- However a request ends, one place cancels its call. It is then in no reference cycle.
- A cut answer is never a success.
- Every queue has a bound in bytes, and one stream never delays another.
- A token costs a few plain calls: no task, timer or log line of its own.
- An error that we expect is caught by name. Any other is a bug, and gives a traceback.
- Every task has an owner. One that dies ends the sidecar.
- A wait for a neighbour ends on its reply. Its deadline is `REPLY_SECS`, or has a reason
  beside it.
"""
