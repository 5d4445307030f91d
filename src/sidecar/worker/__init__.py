"""The serving process. Each part imports only those below it:

main                      starts a worker or a relay-only sidecar, and ends it
probes                    /ready, /status and the other routes
serving, relay_only       build the parts of each kind of sidecar, and own their tasks
health, telemetry         whether we take requests; the load that we report
requests                  each request, from its arrival to its outcome
membership, constraints   our card and our peers; what limits an answer's tokens
translate                 Dynamo's request to OpenEngine's, and the answer back
engine_settings           our settings and the engine's own report, joined
kv_events, model          the router's view of the cache; the model's small files
metrics, config
"""
