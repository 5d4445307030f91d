"""How far a real model's answers to the sidecar's prompts move, with and without a fault.

A CPU repeats itself exactly, so the harmless changes are tried with several sets of prompts, which
stand for other models. Each pair of settings is then one check: the first is an engine's earlier
answers or its peer's, and the second its present ones.
"""

import argparse
import copy
import sys
from itertools import permutations, product

import torch
import transformers

from sidecar.worker.health import answers
from sidecar.worker.membership.report import Answer
from tests.support.real_model import MODEL

BATCH_SIZES = (1, 2, 8)
THREADS = (1, 2)
# As after a block of the cache.
CACHED_TOKENS = 256


@torch.inference_mode()
def answer_together(model, prompts, cached=0, cached_rows=None):
    """The prompts have one length, and make one batch. Their first tokens may be in a cache."""
    rows = torch.tensor([prompt.ids for prompt in prompts])
    cache = None
    if cached:
        start = (rows if cached_rows is None else cached_rows)[:, :cached]
        cache = model(start, logits_to_keep=1).past_key_values
    unseen, steps = rows[:, cached:], []
    for _ in range(answers.ANSWER_TOKENS):
        result = model(unseen, past_key_values=cache, logits_to_keep=1)
        steps.append(result.logits[:, -1].float().log_softmax(-1).topk(answers.CANDIDATES))
        cache, unseen = result.past_key_values, steps[-1].indices[:, :1]
    for row, prompt in enumerate(prompts):
        tops = [
            list(zip(s.indices[row].tolist(), s.values[row].tolist(), strict=True)) for s in steps
        ]
        tokens = [top[0][0] for top in tops]
        yield Answer(tokens, tops, prompt.is_copied_by(tokens))


def check(model, sets, batch_size=1, other_cache=False):
    """The answers to each set of prompts."""
    found = [{} for _ in sets]
    for name, start in product(sets[0], range(0, len(sets), batch_size)):
        prompts = [own[name] for own in sets[start : start + batch_size]]
        cached = CACHED_TOKENS if name == answers.CACHED else 0
        others = torch.tensor([prompt.ids for prompt in prompts]) + 1 if other_cache else None
        for place, answer in enumerate(answer_together(model, prompts, cached, others), start):
            found[place][name] = answer
    return found


def verdict(present, sound):
    far = answers.distance(present, sound)
    if answers.fault_in(present, sound):
        return far, "ejected"
    return far, "finding" if far > answers.NOTABLE_DISTANCE else "not found"


def load(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def harmless_changes(sets):
    """Returns whether none was held against an engine."""
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        model = load(dtype)
        for batch_size, threads in product(BATCH_SIZES, THREADS):
            torch.set_num_threads(threads)
            results.append(check(model, sets, batch_size))
    pairs = [
        pair for one, other in permutations(results, 2) for pair in zip(one, other, strict=True)
    ]
    verdicts = [verdict(*pair) for pair in pairs]
    alarms = sum(kind != "not found" for _, kind in verdicts)
    alarms += sum(answers.copies_nothing(present) for present, _ in pairs)
    copies = [a.is_copy for result in results for own in result for a in own.values()]
    print(
        f"healthy: {len(pairs)} checks of {len(results) * len(sets)} sets of answers, {alarms} "
        f"alarms, greatest distance {max(verdicts)[0]:.2f}, {copies.count(False)} of "
        f"{copies.count(False) + copies.count(True)} copies failed"
    )
    return not alarms


def rounded(weights, bits):
    groups = weights.view(-1, 64)
    step = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view_as(weights)


def changed_models(model):
    for number in range(len(model.model.layers)):
        changed = copy.deepcopy(model)
        for weights in changed.model.layers[number].parameters():
            weights.data.zero_()
        yield f"layer {number} zeroed", changed
    for number in range(2, len(model.model.layers), 5):
        changed = copy.deepcopy(model)
        matrix = changed.model.layers[number].mlp.down_proj.weight
        matrix.data[: len(matrix) // 2] = 0
        yield f"half a matrix of layer {number} zeroed", changed
    for bits in (8, 4):
        changed = copy.deepcopy(model)
        for weights in changed.model.layers.parameters():
            weights.data = rounded(weights.data, bits) if weights.dim() == 2 else weights.data
        yield f"weights rounded to {bits} bits", changed


def faults(sets):
    def show(title, present):
        far, kind = verdict(present, sound)
        by_peers = "ejected" if answers.most_do_better(present, [sound]) else None
        at_start = by_peers or verdict(present, present)[1].replace("not found", "") or None
        at_start = at_start or ("finding" if far > answers.NOTABLE_DISTANCE else "not found")
        print(f"| {title} | {far:.2f} | {kind} | {at_start} |", flush=True)

    model = load(torch.float32)
    (sound,) = check(model, sets)
    print("| Change | Distance | While the engine runs | From its start |\n|---|---|---|---|")
    show("another request's KV in the cache", *check(model, sets, other_cache=True))
    for title, changed in changed_models(model):
        show(title, *check(changed, sets))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=8, help="of prompts; 0 tries only the faults")
    count = parser.parse_args().sets
    config = transformers.AutoConfig.from_pretrained(MODEL)
    vocabulary = config.vocab_size, config.bos_token_id
    faults([answers.own_prompts(*vocabulary)])
    sets = [answers.own_prompts(*vocabulary, seed) for seed in range(count)]
    return int(bool(sets) and not harmless_changes(sets))


if __name__ == "__main__":
    sys.exit(main())
