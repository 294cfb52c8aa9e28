"""Tells a `break` from an exception, which close a loop's generator in the same way.

After a `break` the step is whole, and is saved. After an exception the optimizer may be half way
through its update, and saving would corrupt the run.
"""

import dis
import inspect
import sys
from types import FrameType

# The instructions with which `break` and `return` drop a loop's iterator.
DROPS_ITERATOR = {"POP_TOP", "POP_ITER"}

Position = tuple[int, int]


def position_of_caller() -> Position | None:
    """Where the `for` statement stands that has resumed the calling generator."""
    frame = _looping_frame()
    return (id(frame), frame.f_lasti) if frame else None


def was_left_on_purpose(loop: Position | None) -> bool:
    """Whether the calling generator is being closed by anything but an exception."""
    frame = _looping_frame()
    if frame is None:
        return False
    # A wrapper such as `islice` drops it while the `for` statement asks for the next step.
    is_between_steps = (id(frame), frame.f_lasti) == loop
    return is_between_steps or dis.opname[frame.f_code.co_code[frame.f_lasti]] in DROPS_ITERATOR


def _looping_frame() -> FrameType | None:
    """The first frame above the generators, since one may wrap another, as `tqdm` does."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame
