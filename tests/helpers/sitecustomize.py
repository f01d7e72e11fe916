"""Python runs this in every interpreter that a test starts, since conftest puts this folder on PYTHONPATH."""

import atexit
import gc

atexit.register(gc.freeze)  # the last collections would walk all of torch, for half a second
