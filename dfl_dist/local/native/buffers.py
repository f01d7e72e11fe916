"""Gives the tensors of a step their memory. One that is no longer needed hands it on, while it is in the cache."""

import re
from collections.abc import Collection, Mapping, Sequence

TENSOR = re.compile(r"@\w+")  # how a statement names one


def share_buffers(
    statements: Sequence[str], sizes: Mapping[str, int], alone: Collection[str]
) -> list[list[str]]:
    """For each buffer, the tensors that live in it one after the other. Those in `alone` share with none."""
    uses = [dict.fromkeys(TENSOR.findall(statement)) for statement in statements]
    last_use = {tensor: number for number, tensors in enumerate(uses) for tensor in tensors}
    buffers: list[list[str]] = []
    free: list[list[str]] = []  # the latest first
    homes: dict[str, list[str]] = {}
    for number, tensors in enumerate(uses):
        for tensor in (tensor for tensor in tensors if tensor not in homes):
            fitting = [buffer for buffer in free if tensor not in alone and sizes[buffer[0]] >= sizes[tensor]]
            if fitting:
                free.remove(home := min(fitting, key=lambda buffer: sizes[buffer[0]]))
            else:
                buffers.append(home := [])
            home.append(tensor)
            homes[tensor] = home
        free[:0] = [homes[tensor] for tensor in tensors if last_use[tensor] == number and tensor not in alone]
    return buffers
