"""An agent's conversation through the real SDKs, in the same terms on each of the three APIs."""

import json
from typing import NamedTuple


class Reply(NamedTuple):
    thought: str
    text: str
    # Each is a name and its arguments.
    calls: list


def _reply(thought, text, calls):
    return Reply((thought or "").strip(), (text or "").strip(), calls)


class Conversation:
    """`functions` are as in a chat's `tools`. An option that an API lacks is a TypeError."""

    def __init__(self, frontend, functions=(), stream=False):
        self.frontend = frontend
        self.functions = functions
        self.stream = stream
        self.history = []
        self._call_ids = []
        # Of all the calls that have had a result.
        self.call_ids = set()

    def ask(self, text, **options):
        self.history.append({"role": "user", "content": text})
        return self.turn(**options)

    def report(self, result, **options):
        """Gives that result for each call of the last turn."""
        self.history += self._results(result)
        self.call_ids.update(self._call_ids)
        return self.turn(**options)


class Chat(Conversation):
    def turn(self, force=None, schema=None, **options):
        completions = self.frontend.client.chat.completions
        if self.functions:
            options["tools"] = [{"type": "function", "function": f} for f in self.functions]
        if force:
            named = {"type": "function", "function": {"name": force}}
            options["tool_choice"] = force if force == "required" else named
        if schema:
            wanted = {"name": "answer", "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": wanted}
        options |= {"model": self.frontend.model, "messages": self.history}
        if self.stream:
            with completions.stream(**options) as events:
                choice = events.get_final_completion().choices[0]
        else:
            choice = completions.create(**options).choices[0]
        message = choice.message
        calls = message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        thought = getattr(message, "reasoning_content", None)
        turn = {"role": "assistant", "content": message.content, "reasoning_content": thought}
        kept = {"id": True, "type": True, "function": {"name", "arguments"}}
        if calls:
            turn["tool_calls"] = [call.model_dump(include=kept) for call in calls]
        self.history.append(turn)
        self._call_ids = [call.id for call in calls]
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return _reply(thought, message.content, made)

    def _results(self, result):
        return [{"role": "tool", "tool_call_id": id, "content": result} for id in self._call_ids]


class Responses(Conversation):
    def turn(self, force=None, schema=None):
        responses = self.frontend.client.responses
        options = {"model": self.frontend.model, "input": self.history}
        options["reasoning"] = {"summary": "auto"}
        if self.functions:
            options["tools"] = [{"type": "function", **f} for f in self.functions]
        if force:
            named = {"type": "function", "name": force}
            options["tool_choice"] = force if force == "required" else named
        if schema:
            options["text"] = {
                "format": {"type": "json_schema", "name": "answer", "schema": schema}
            }
        if self.stream:
            with responses.create(stream=True, **options) as events:
                response = list(events)[-1].response
        else:
            response = responses.create(**options)
        assert response.status == "completed"
        self.history += [item.model_dump(exclude_none=True) for item in response.output]
        thoughts = (item for item in response.output if item.type == "reasoning")
        thought = "".join(part.text for item in thoughts for part in item.content or item.summary)
        calls = [item for item in response.output if item.type == "function_call"]
        self._call_ids = [call.call_id for call in calls]
        made = [(call.name, json.loads(call.arguments)) for call in calls]
        return _reply(thought, response.output_text, made)

    def _results(self, result):
        kind = "function_call_output"
        return [{"type": kind, "call_id": id, "output": result} for id in self._call_ids]


class Messages(Conversation):
    def turn(self, force=None, stop=None):
        # Here, since it takes seconds, which each test process would otherwise pay.
        import anthropic

        client = anthropic.Anthropic(base_url=self.frontend.url, api_key="unused", max_retries=0)
        options = {"model": self.frontend.model, "max_tokens": 8000, "messages": self.history}
        options["thinking"] = {"type": "adaptive"}
        if self.functions:
            options["tools"] = [
                {
                    "name": f["name"],
                    "description": f["description"],
                    "input_schema": f["parameters"],
                }
                for f in self.functions
            ]
        if force:
            named = {"type": "tool", "name": force}
            options["tool_choice"] = {"type": "any"} if force == "required" else named
        if stop:
            options["stop_sequences"] = stop
        if self.stream:
            with client.messages.stream(**options) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**options)
        self.history.append({"role": "assistant", "content": message.content})
        calls = [block for block in message.content if block.type == "tool_use"]
        assert (message.stop_reason == "tool_use") == bool(calls)
        self._call_ids = [call.id for call in calls]
        thought = "".join(block.thinking for block in message.content if block.type == "thinking")
        text = "".join(block.text for block in message.content if block.type == "text")
        return _reply(thought, text, [(call.name, call.input) for call in calls])

    def _results(self, result):
        parts = [
            {"type": "tool_result", "tool_use_id": i, "content": result} for i in self._call_ids
        ]
        return [{"role": "user", "content": parts}]


APIS = (Chat, Responses, Messages)
