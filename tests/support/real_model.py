"""The demo's model, and what transformers itself makes of a question."""

import functools

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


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
