"""What every other folder uses. Importing it does not import torch."""

# ruff: noqa: F401
from lit_rlhf.common.errors import (
    UserError,
    first_line,
    require,
    require_choice,
    require_known_format,
    require_range,
)
from lit_rlhf.common.files import explaining_failure, link, replacing, replacing_folder, write_text
from lit_rlhf.common.imports import import_object, is_hub_name, make_importable, require_extra
from lit_rlhf.common.strict_json import as_json, json_line
from lit_rlhf.common.terminal import counted, one_line, printable
