"""Reads a JSON list or a JSON Lines file whose records are tokenised already."""

import json
import re
from pathlib import Path
from typing import Any

from dfl_dist.errors import InputError, brief

_HAS_TOKENS = re.compile(rb'[{,]\s*"input_ids"\s*:\s*\[')


def holds_token_records(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") or not path.is_file():
        return False
    with open(path, "rb") as file:
        return bool(_HAS_TOKENS.search(file.read(2**20)))


def read_token_records(path: Path) -> list[dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
        return (
            json.loads(text)
            if text[0] == "["
            else [json.loads(row) for row in text.split("\n") if row.strip()]
        )
    except ValueError as error:
        raise InputError(
            f"it is neither a JSON list nor a JSON record on each line ({brief(error)})."
        ) from None
