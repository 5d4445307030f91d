"""Open requests, from their arrival to their outcome. CONTRIBUTING.md walks through their path.

Dynamo's own threads talk to the frontend. The event loop talks to the engine, and does all else but
the last step of `egress`. A chunk is Dynamo's message of some tokens for one choice.

When the engine fails a request, `recovery` decides what follows. It has `passing` give the request
to a peer, and `quarantine` find out whether the request is to blame.
"""
