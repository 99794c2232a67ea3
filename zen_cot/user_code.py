"""Loads, fingerprints and calls a user's task or reward, named `FILE.py:NAME` or `module:NAME`."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
import types
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zen_cot.errors import InputError, UserCodeError, get_first_line


def is_reference(text: str) -> bool:
    return ":" in text


def load_object(reference: str) -> Any:
    """Returns the object that `reference` names. A file is executed again after each edit."""
    location, _, name = reference.rpartition(":")
    module = _load_module(location)
    if not hasattr(module, name):
        raise InputError(f"{location} does not define {name!r}")
    return getattr(module, name)


def compute_fingerprint(reference: str) -> str:
    """Hashes the name, the file that defines it, and the files beside it that it imports."""
    location, _, name = reference.rpartition(":")
    value = load_object(reference)
    is_definition = inspect.isclass(value) or inspect.isfunction(value)
    definition: Any = value if is_definition else type(value)
    return _hash_definition(definition, name, _load_module(location))


@functools.cache  # An imported module is not executed again, so later edits must not count.
def _hash_definition(definition: Any, name: str, named_module: types.ModuleType) -> str:
    modules = (named_module, inspect.getmodule(definition))
    paths = [Path(x) for module in modules if (x := getattr(module, "__file__", None))]
    paths = [path.resolve() for path in paths if path.suffix == ".py"]
    if paths:
        sources = _remove_unused_definitions(list(read_sources(paths).values()), name)
    else:  # A notebook's module has no file, but IPython keeps the source of each function.
        sources = _read_function_sources(definition)
    return hashlib.sha256(ascii([name, sources]).encode()).hexdigest()[:12]


def call_function(function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`. An exception in user code becomes a `UserCodeError`."""
    if getattr(function, "__module__", "").partition(".")[0] == "zen_cot":
        return function(*args)
    try:
        return function(*args)
    except Exception as error:
        raise _describe_exception(error, describe_function(function)) from error


def describe_function(function: Callable[..., Any]) -> str:
    """Returns `FILE:LINE, in NAME`, for an error message."""
    if code := getattr(inspect.unwrap(function), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}, in {code.co_name}"
    return getattr(function, "__name__", type(function).__name__)


def _load_module(location: str) -> types.ModuleType:
    if not location.endswith(".py"):
        with _extend_import_path(Path.cwd()):
            return _run_import(location, lambda: importlib.import_module(location))
    if not (path := Path(location).expanduser().resolve()).is_file():
        raise InputError(f"{location} is not a file")
    return _run_import(location, lambda: _execute_file(tuple(read_sources([path]).items())))


def _run_import(location: str, load: Callable[[], types.ModuleType]) -> types.ModuleType:
    try:
        return load()
    except Exception as error:
        raise _describe_exception(error, location) from error


@functools.cache
def _execute_file(sources: tuple[tuple[Path, str], ...]) -> types.ModuleType:
    """`sources` has the file to execute, then the files beside it that it imports."""
    (path, source), *imported = sources
    for imported_path, _ in imported:  # They may have been edited too.
        sys.modules.pop(imported_path.stem, None)
    # The name is unique to the path, so that a file called `math.py` replaces no module.
    module = types.ModuleType(f"user_code_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    with _extend_import_path(path.parent):
        exec(compile(source, path, "exec"), module.__dict__)
    return module


@contextlib.contextmanager
def _extend_import_path(directory: Path) -> Iterator[None]:
    # Cached bytecode would hide an edit of equal size within the same second.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.append(entry := f"{directory}/")  # The slash keeps it distinct from an existing one.
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_setting
        sys.path.remove(entry)


def read_sources(paths: list[Path]) -> dict[Path, str]:
    """Reads `paths` and, recursively, the modules in their directories that they import."""
    sources, pending = {}, paths[::-1]
    while pending:
        if (path := pending.pop()) in sources or not path.is_file():
            continue
        sources[path] = importlib.util.decode_source(path.read_bytes())
        for node in ast.walk(ast.parse(sources[path], path)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None), *(alias.name for alias in node.names)]
                pending += [path.with_name(f"{name}.py") for name in names if name]
    return sources


def _remove_unused_definitions(sources: list[str], name: str) -> list[str]:
    """So that an edit to a reward does not change the fingerprint of a task in the same file."""
    lines, word_counts = sources[0].split("\n"), Counter(re.findall(r"\w+", " ".join(sources)))
    for node in reversed(ast.parse(sources[0]).body):
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.decorator_list:
            continue
        if node.name != name and word_counts[node.name] == 1:
            del lines[node.lineno - 1 : node.end_lineno]
    return ["\n".join(lines), *sources[1:]]


def _read_function_sources(definition: Any) -> list[str]:
    members = [definition, *(member for _, member in inspect.getmembers(definition))]
    functions = filter(inspect.isfunction, members)
    return [inspect.getsource(x) for x in functions if x.__module__ == definition.__module__]


def _describe_exception(error: Exception, default_location: str) -> UserCodeError:
    """Locates `error` at the innermost frame in the directory of the user's outermost frame."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__, ast.__file__)
        and not frame.filename.startswith("<frozen")
    ]
    location = default_location
    if frames:
        directory = Path(frames[0].filename).parent
        frame = next(x for x in reversed(frames) if Path(x.filename).parent == directory)
        location = f"{frame.filename}:{frame.lineno}, in {frame.name}"
    return UserCodeError(f"{location}: {type(error).__name__}: {get_first_line(error)}")
