"""The `chat_template` option."""

from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from lit_rlhf.common import UserError, is_hub_name, require
from lit_rlhf.models.loading.quiet import explaining_load


def read_template(given: str | Path) -> Any:
    """From Jinja text, a file of it, or a model whose tokenizer has one."""
    template = str(given)
    if "{{" not in template and "{%" not in template:
        path = Path(template).expanduser()
        if not path.is_file():
            require(
                path.is_dir() or (is_hub_name(template) and not template.endswith((".jinja", ".j2", ".txt"))),
                f"chat_template must be Jinja text, a file or a model, and there is no file {template}.",
            )
            with explaining_load(f"{template}, for its chat template"):
                found = AutoTokenizer.from_pretrained(
                    path if path.is_dir() else template, trust_remote_code=False
                )
            require(found.chat_template, f"chat_template names {template}, which has none.")
            return found.chat_template
        template = path.read_text(encoding="utf-8-sig")
    try:
        render_jinja_template([], chat_template=template)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"chat_template is not valid Jinja, at line {error.lineno}: {error.message}."
        ) from error
    return template
