from tests.cli.conftest import toy  # noqa: F401
