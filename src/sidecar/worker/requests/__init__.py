"""Open requests: the handler, each role's part, handoffs, and the way back to the frontend.

Dynamo's own threads talk to the frontend. The event loop talks to the engine, and does all else but
the last step of `egress`. A chunk is Dynamo's message of some tokens for one choice. A request goes
this way:

- Dynamo calls `handler`, with the tokenized request and a sender.
- `roles` has `translate` build a Plan: the bytes of the Generate call, and what to expect of the
  answer. That, or `admission`, may refuse it.
- `inflight` notes the new `request`, and starts its call on a connection of `openengine.pool`.
- The connection passes the engine's messages to the request, and `translate.stream` turns them into
  chunks.
- `egress` hands the chunks to Dynamo.
- Every ending leads to `Request._exit`. `inflight` then sends Abort if the engine may still be
  working, and `handoffs` releases a handoff that was not used. The handler counts the outcome.
"""
