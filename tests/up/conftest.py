import pytest

from sidecar.worker.config import model_length


@pytest.fixture(autouse=True)
def _hub_models_have_4096_tokens(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("hub") / "config.json"
    path.write_text('{"max_position_embeddings": 4096}')
    monkeypatch.setattr(model_length, "_download", lambda *_: path)
