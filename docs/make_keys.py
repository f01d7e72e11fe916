"""Write docs/keys.md from the keys' own definitions: `python docs/make_keys.py`."""

import re
from itertools import groupby
from pathlib import Path

from dfl_dist.config.flags import algorithms_keys, describe_key
from dfl_dist.config.keys import EXECUTION_KEYS, Keys

PAGE = Path(__file__).with_name("keys.md")
_SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_INTRODUCTION = """\
# Keys

<!-- Written by docs/make_keys.py from dfl_dist/config/keys.py and docs/algorithms.md. -->

A key is one setting of a run. It has the same name as a flag (`--batch_size=50`), in a YAML file
(`batch_size: 50`), in a sweep file and in Python (`dfl_dist.Config(batch_size=50)`). A flag overrides the YAML
file that `--config` names.

- Letter case is ignored in built-in keys and their named values, and you can write `-` for `_`.
- `--augment`, `--augment=True` and `--augment=false` all work, as do `--clip_norm=None` and `--lr=1e-05`.
- Paths are relative to the working directory, also in a YAML file.
- Your own algorithm, model, data, loss or rule can [add keys](extending.md#own-keys), which can always be written
  with the part's name, as in `--algorithm.mu=0.1`.
- torchrun may mistake a flag such as `--m` or `--log` for one of its own options.
  To prevent that, write `torchrun ... -m -- dfl_dist train`.

You may change a key marked † when you [resume a run](runs.md#resuming). The other keys determine the result.
"""


def _row(name: str) -> str:
    _, choices, default, meaning = describe_key(name)
    bounds = [
        f"{sign} {f'{bound:,}' if isinstance(bound, int) else f'{bound:g}'}"
        for limit in Keys.model_fields[name].metadata
        for kind, sign in _SIGNS.items()
        if (bound := getattr(limit, kind, None)) is not None
    ]
    values = ", ".join([f"`{choice}`" for choice in choices] + bounds)
    meaning = meaning.replace("<", "&lt;")
    return f"| `{name}`{' †' * (name in EXECUTION_KEYS)} | `{default}` | {values} | {meaning} |"


def _meaning_in_the_guide(name: str) -> str:
    """An algorithm's argument need not have a description. Then its row in algorithms.md gives the meaning."""
    guide = PAGE.with_name("algorithms.md").read_text(encoding="utf-8")
    (meaning,) = re.findall(rf"^\|[^|]*\| `{name}` \|[^|]*\|[^|]*\| ([^|]*) \|$", guide, re.MULTILINE)
    return meaning


def page() -> str:
    lines = [_INTRODUCTION]
    for group, names in groupby(Keys.model_fields, key=lambda name: describe_key(name)[0]):
        lines += [f"## {group}\n", "| Key | Default | Values | Meaning |", "|---|---|---|---|"]
        lines += [*map(_row, names), ""]
    lines += [
        "## Keys of single algorithms\n",
        "| Key | Algorithms | Default | Meaning |",
        "|---|---|---|---|",
    ]
    for name, uses in algorithms_keys().items():
        for owners, default, meaning in uses:
            lines.append(f"| `{name}` | {owners} | `{default}` | {meaning or _meaning_in_the_guide(name)} |")
    lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
