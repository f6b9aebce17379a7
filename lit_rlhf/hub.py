"""What a name on the Hugging Face hub looks like, for models and for datasets."""

import re


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))
