"""Downloads one large file, going on from where an earlier try stopped."""

import logging
from http import HTTPStatus
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

_log = logging.getLogger(__name__)
_PIECE = 1 << 16


def continue_download(url: str, partial: Path, md5: str) -> None:
    """Complete `partial`, or raise OSError. What has arrived is kept, unless it is known to be wrong."""
    from torchvision.datasets.utils import check_integrity

    is_whole = _append_rest(url, partial)
    if check_integrity(partial, md5):
        return
    if is_whole:
        partial.unlink(missing_ok=True)
        raise OSError("what arrived does not have the published checksum")
    raise OSError("the connection closed early")


def _append_rest(url: str, partial: Path) -> bool:
    """Whether the file has reached the length that the server states."""
    start = partial.stat().st_size if partial.exists() else 0
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={start}-"} if start else {}))
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server sends all of it again
        start = 0
    total = start + response.length if response.length else None
    with response, partial.open("ab" if start else "wb", buffering=0) as file:
        while piece := response.read1(_PIECE):
            before = file.tell()
            file.write(piece)
            if total and 10 * before // total < 10 * file.tell() // total:
                _log.info(f"Downloaded {file.tell() / 1e6:.0f} of {total / 1e6:.0f} MB.")
        return file.tell() == total
