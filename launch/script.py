"""Runs a verb's script: parses its flags and config overrides, and prints errors as one line."""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from logging import Formatter
from pathlib import Path
from typing import Any

from absl import app, flags, logging

from zen_cot.errors import InputError, Stopped, get_first_line, is_out_of_memory
from zen_cot.launch import options
from zen_cot.reporting.display import escape_control_characters

_OVERRIDE_PREFIX = "--config."
_MAX_ERROR_CHARACTERS = 1000  # An error may quote a file's text.


def run_script(main: Callable[..., None], positional: bool = False) -> None:
    """Calls `main` with the config overrides, and with the other arguments if it takes any."""
    overrides: dict[str, str] = {}

    def parse_flags(argv: list[str]) -> list[str]:
        remaining, arguments = [], iter(argv)
        for argument in arguments:
            if argument.startswith(_OVERRIDE_PREFIX) and "config" in flags.FLAGS:
                field, equals, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
                overrides[field] = value if equals else next(arguments, "")
            elif argument in ("-h", "--help"):  # absl's handler exits with status 1.
                app.usage(shorthelp=True, writeto_stdout=True, exitcode=0)
            else:
                remaining += [argument, *arguments] if argument == "--" else [argument]
        return app.parse_flags_with_usage(remaining)

    def run_main(argv: list[str]) -> None:
        if argv[1:] and not positional:
            sys.exit(f"error: unexpected argument {argv[1]!r}")
        try:
            options.join_hosts()
            main(overrides, *([argv[1:]] if positional else []))
        except BrokenPipeError:  # As after `| head`.
            os._exit(141)
        except (InputError, OSError) as error:
            sys.exit(f"error: {escape_control_characters(str(error)[:_MAX_ERROR_CHARACTERS])}")
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            sys.exit(f"error: out of memory; try smaller batches or rows: {get_first_line(error)}")
        except Stopped as stop:
            print(stop, file=sys.stderr)
            sys.exit(128 + stop.signal)
        except KeyboardInterrupt:
            sys.exit(130)

    sys.unraisablehook = _redeliver_interrupt
    _enable_compilation_cache()
    logging.set_verbosity(logging.WARNING)  # Orbax is verbose at INFO.
    logging.get_absl_handler().setFormatter(Formatter("%(levelname)s: %(message)s"))
    app.run(run_main, flags_parser=parse_flags)


def _redeliver_interrupt(unraisable: Any) -> None:
    """Python discards a Ctrl-C that arrives in a finalizer or in JAX's garbage collection hook."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        # Delayed, or it would be raised in this hook and discarded again.
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)


def _enable_compilation_cache() -> None:
    """JAX reads these variables on import, so this must run first."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zen_cot", "xla")
    # A kill can leave an entry without its timestamp file, after which JAX cannot add entries.
    for entry in directory.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(1 << 30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
