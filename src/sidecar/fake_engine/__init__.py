"""A stand-in for TensorRT-LLM's OpenEngine server, with its rejections and oddities.

The oddities that the sidecar must live with:

- The tokenizer's EOS is streamed; any other stop token is trimmed, unless the request keeps stops.
  When several rules fit one token, EOS beats length, and length beats a stop.
- `ignore_eos` also turns off every stop token. `top_k` -1 is refused.
- A prompt that is too long, or holds an unknown id, is reported as `INTERNAL`.
- Abort drops a queued request without an event, and leaves its stream open.
- Too many prompt logprobs give an error event, and generation goes on.
- 1.3 sends a finish before a handoff. A decode leg applies no rule to its first token.
- A stop text also matches across the end of the prompt. One that is found in decoded text ends the
  whole call, with every choice, while the executor runs on to `max_tokens`.
- Prompt logprobs of a cached prefix are shifted, and the last ones are missing.
- With several ranks, the prompt `[1]` without a salt is a fatal error. The engine's own inference
  probe sends just that.
- With conversation affinity, a rank without a conversation id is refused.
- A write that blocks for 30 s aborts its request.
"""

from sidecar.fake_engine.faults import Fault
from sidecar.fake_engine.options import EngineOptions
from sidecar.fake_engine.scripted import scripted_tokens, write_toy_model
from sidecar.fake_engine.server import FakeEngine

__all__ = ["EngineOptions", "FakeEngine", "Fault", "scripted_tokens", "write_toy_model"]
