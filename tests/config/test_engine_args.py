import pytest

from sidecar.worker.config import engine_args

CLEAN = "kv:\n  size: 0\n  reuse: false\n  share: 0.00001\n"
VALUES = {"kv": {"size": 0, "reuse": False, "share": 0.00001}}


@pytest.fixture
def load(tmp_path):
    def load(content):
        raw = content if isinstance(content, bytes) else content.encode()
        (path := tmp_path / "engine.yaml").write_bytes(raw)
        return engine_args.from_file(str(path)).values

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "# top\n---\n" + CLEAN.replace("\n", "  # why\n") + "...\n",
        "kv:\n  <<: &base {size: 5, reuse: false}\n  size: 0\n  share: 0.00001",
        '\ufeff{\n\t"kv": {"size": 0, "reuse": false, "share": 1e-5}\r\n}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, content):
    assert load(content) == VALUES


@pytest.mark.parametrize("content", ["", "\n# nothing\n", "---\n", "{}", "\ufeff"])
def test_an_empty_file_sets_nothing(load, content):
    assert load(content) == {}


ALIASES = "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CLEAN + "  size: 1\n", "line 5 repeats 'size' of line 2"),
        ('{"a": 1,\n"a": 2}', "line 2 repeats 'a'"),
        ("a: 1\n---\nb: 2\n", "line 2"),
        ("a:\n\tb: 1\n", "line 2"),
        ("a: 1\nb: *missing\n", "line 2"),
        ("a: 1\nb: !!python/name:os.system\n", "line 2"),
        ("a: 1\nb: \x00\n", "line 2"),
        (b"a: 1\nb: \xff\n", "line 2 is not UTF-8"),
        ("- a\n", "key: value"),
        ("a: &a [*a]", "nest more than"),
        pytest.param("[" * 5000, "nest more than", id="deep"),
        pytest.param(ALIASES, "fewer aliases", id="aliases"),
        pytest.param("#" * 2**20 + "\n", "more than 1048576 bytes", id="large"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(load, content, named):
    with pytest.raises(ValueError, match=named):
        load(content)
