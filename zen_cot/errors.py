"""The errors that launchers print without a traceback, and warnings."""

import functools

from absl import logging

warn_once = functools.cache(logging.warning)


class InputError(ValueError):
    """A user-supplied argument, config or file is invalid. The message names the cause."""


class TrainingError(InputError):
    """A stage diverged or had no learning signal, and saved no finished model."""


class UserCodeError(InputError):
    """A user's task or reward raised an exception or returned an invalid value."""


class Stopped(KeyboardInterrupt):
    """A signal ended training, after a checkpoint was saved."""

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(f"Saved at step {step}. Run the same command again to go on.")
        self.signal = signal


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Also matches the message, since XLA raises one exception type for all errors."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()
