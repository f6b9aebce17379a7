import pytest

from lit_rlhf.models.families import load_actor
from lit_rlhf.models.loading.pretrained import open_pretrained
from lit_rlhf.models.loading.sources import Sources


@pytest.fixture
def actor_at():
    def load(folder, **settings):
        return load_actor(open_pretrained(Sources().resolve(folder)), **{"max_new_tokens": 8, **settings})

    return load
