"""A model folder whose tokens spell any text, so that a test can dictate what the engine says."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from sidecar.fake_engine import scripted, write_toy_model

THINK = ("<think>", "</think>")
# A system message stands at the very end of the prompt, so that a request can choose that end.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages if m.role != 'system' %}<s>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}</s>{% endfor %}"
    "<s>AI\n{% if messages[0].role == 'system' %}{{ messages[0].content }}"
    "{% elif enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n"
    "{% else %}<think>\n{% endif %}"
)


class ByteModel:
    def __init__(self, folder, markers=THINK):
        """Each of `markers` is one token. All other text takes a token for each byte."""
        self.path = str(write_toy_model(folder))
        alphabet = [*scripted.SPECIAL_WORDS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        spare = [f"_{n}" for n in range(1024 - len(alphabet) - len(markers))]
        vocabulary = {text: token for token, text in enumerate(alphabet + spare)}
        self.tokenizer = tokenizer = Tokenizer(models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(list(scripted.SPECIAL_WORDS))
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
        tokenizer.save(str(folder / "tokenizer.json"))
        config = folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))

    def dictate(self, engines, text, times=1):
        """The next answer of these engines, which are one or a pair, is `text`."""
        tokens = [*self.tokenizer.encode(text).ids, scripted.EOS_ID]
        for engine in engines:
            engine.inject("tokens", tokens=tokens, times=times)

    def prompt_of(self, engine):
        return self.tokenizer.decode(engine.last_request["token_ids"]["ids"], False)
