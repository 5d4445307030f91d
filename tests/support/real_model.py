"""The demo's model, and what transformers itself makes of a question."""

import copy
import functools
import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
# The model was not trained to think, so this shows it how. Each marker is several tokens to it.
THINKING_TEMPLATE = (
    "{% for question, thought, answer in [('Is ice cold?', 'Ice is frozen water.', 'yes'), "
    "('What is 2 and 2?', 'I add them.', '4'), ('Is fire wet?', 'Fire is dry.', 'no')] %}"
    "<|im_start|>user\n{{ question }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n{{ thought }}\n</think>{{ answer }}<|im_end|>\n{% endfor %}"
    "<|im_start|>user\n{{ messages[-1].content }}<|im_end|>\n<|im_start|>assistant\n<think>\n"
)


@functools.cache
def reference(max_tokens):
    """Greedy token ids, their logprobs and the text."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    result = model.generate(
        **prompt,
        do_sample=False,
        max_new_tokens=max_tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = result.sequences[0, prompt["input_ids"].shape[1] :].tolist()
    logprobs = [row[0].log_softmax(-1)[i].item() for row, i in zip(result.logits, ids, strict=True)]
    return ids, logprobs, tokenizer.decode(ids, skip_special_tokens=True)


def reference_scores(text):
    """The logprob of each token of `text` after the first."""
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.inference_mode():
        rows = model(ids).logits[0, :-1].log_softmax(-1)
    return rows.gather(1, ids[0, 1:, None]).flatten().tolist()


def small_files(name):
    """The folder of a hub model's tokenizer and template."""
    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    with suppress(EntryNotFoundError):
        hf_hub_download(name, "chat_template.jinja")
    return max(Path(hf_hub_download(name, file)).parent for file in names)


def reference_prompt(folder, body):
    """The token ids that transformers makes of a chat request."""
    import transformers

    messages = copy.deepcopy(body["messages"])
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages,
        tools=body.get("tools"),
        add_generation_prompt=True,
        return_dict=False,
        **body.get("chat_template_kwargs", {}),
    )
