import sys

import pytest

from lit_rlhf.common import UserError, import_object


@pytest.fixture(autouse=True)
def folder(saved, tmp_path, monkeypatch):
    saved("own_rewards.py", "class Scale:\n    top = 5\nmarker = object()\n")
    saved("own_needy.py", "import own_absent\n")
    saved("own_broken.py", "1 / 0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_rewards", None)


@pytest.mark.parametrize("path", ["own_rewards.Scale", "own_rewards:Scale", "own_rewards.py:Scale"])
def test_each_spelling(path):
    assert import_object(path).top == 5


def test_a_file_runs_once():
    assert import_object("own_rewards.py:marker") is import_object("./own_rewards.py:marker")


@pytest.mark.parametrize(
    "path, message",
    [
        ("reward", "not an import path"),
        ("own_rewards.py", "not an import path"),
        ("own_absent.inner.f", "No module named 'own_absent'"),
        ("own_absent.py:f", "No such file"),
        ("own_rewards:Scale.bottom", "has no attribute 'bottom'"),
        ("own_needy.f", "own_needy.f .*No module named 'own_absent'"),
        ("own_broken.py:f", "own_broken.py:f .ZeroDivisionError"),
    ],
)
def test_the_cause_is_named(path, message):
    with pytest.raises(UserError, match=message):
        import_object(path)
