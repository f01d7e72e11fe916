"""Writes a run's pretrained model in its own library's layout."""

import logging
import os
import shutil
from pathlib import Path

from dfl_dist.analysis.stored_run import StoredRun
from dfl_dist.errors import InputError

log = logging.getLogger(__name__)


def export(run: StoredRun, model: str | None, out: Path) -> None:
    """`model` says where the pretrained model is, if it has moved. `out` appears only once it is whole."""
    if "base" not in run.about:
        raise InputError(
            f"{run.folder} did not start from a pretrained model, so no library knows its layout. Its weights are "
            "in its model.safetensors, and dfl_dist.load_model gives the module."
        )
    if os.path.exists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"out: {out} exists, and is no empty folder. Give another --out, or remove it.")
    base = run.base(model)
    assert base is not None
    module, place = run.model(model).module.to(run.dtype), out.resolve()
    draft = place.with_name(f".{place.name}.{os.getpid()}.partial")
    try:
        draft.mkdir(parents=True)
        base.save(module, run.about, draft)
        if run.summary["status"] != "finished":
            done, planned = run.summary["round"], run.keys["rounds"]
            note = f"This model is of an unfinished run, which stopped after round {done} of {planned}."
            log.warning(note)
            (draft / "README.md").write_text(f"{note}\n", encoding="utf-8")
        draft.replace(place)
    except OSError as error:
        raise InputError(f"out: cannot write {out} ({error.strerror}). Give another --out.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
