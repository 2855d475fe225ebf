"""Has Python read a job's code as it was submitted.

Only the text is replaced. `__file__`, `sys.path` and `sys.argv` still name the user's folder, so
the data and the results beside a script stay where they are.
"""

from __future__ import annotations

import _io
import io
import os
import sys
import zipimport
from importlib.machinery import ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import IO, Any

_open_code = io.open_code


class Snapshot:
    """The copies in the archive, each under its real folder and its own name."""

    def __init__(self, archive: str) -> None:
        self._read = zipimport.zipimporter(archive).get_data
        self.paths = set(self._read("index").decode().split("\0")) - {""}
        self._folders = {os.path.dirname(path) for path in self.paths}
        self._real_folders: dict[str, str] = {}
        self._edited: set[str] = set()

    def _resolve(self, path: str) -> str:
        folder, name = os.path.split(path)
        if not os.path.isabs(folder):
            return os.path.join(os.path.realpath(folder), name)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def has(self, path: str) -> bool:
        return self._resolve(path) in self.paths

    def has_folder(self, path: str) -> bool:
        return self._resolve(path) in self._folders

    def is_edited(self, path: str) -> bool:
        return self._resolve(path) in self._edited

    def source(self, path: str) -> bytes:
        """Also hands it to `inspect`, from which TorchScript and Triton compile."""
        import linecache
        from importlib.util import decode_source

        source = self._read("as-submitted" + self._resolve(path))
        try:
            lines = list(io.StringIO(decode_source(source)))
            # An entry without a time is never checked against the file.
            linecache.cache[path] = (len(source), None, lines, path)
        except (SyntaxError, UnicodeError):
            pass  # The compiler reports it.
        if not self.is_edited(path) and _present_text(path) != source:
            self._edited.add(self._resolve(path))
            _note(f"{path} has changed; the job runs it as it was submitted")
            if sys.excepthook is sys.__excepthook__:
                sys.excepthook = _print_exception
        return source


def install(archive: str) -> None:
    snapshot = Snapshot(archive)
    if not snapshot.paths:
        return
    # Now, before the user's folder is on the path, where a `token.py` would hide Python's.
    import importlib.util
    import linecache  # noqa: F401
    import tokenize  # noqa: F401

    get_code, find_spec = SourceFileLoader.get_code, FileFinder.find_spec

    def open_code(path: str) -> IO[bytes]:
        return io.BytesIO(snapshot.source(path)) if snapshot.has(path) else _open_code(path)

    def code_of(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if not snapshot.has(path := os.fspath(loader.path)):
            return get_code(loader, fullname)
        # A .pyc follows the file in the folder, so none is read or written.
        return loader.source_to_code(snapshot.source(path), path)

    def spec_of(finder: FileFinder, name: str, target: ModuleType | None = None) -> Any:
        """Also finds a module that has since been removed or renamed."""
        present = find_spec(finder, name, target)
        if present and isinstance(present.loader, ExtensionFileLoader):
            return present
        base = os.path.join(finder.path, name.rpartition(".")[2])
        for path in (os.path.join(base, "__init__.py"), base + ".py"):
            if snapshot.has_folder(os.path.dirname(path)) and snapshot.has(path):
                if present and present.origin == path:
                    return present
                return importlib.util.spec_from_file_location(name, path)
        if not present and snapshot.has_folder(base):
            present = ModuleSpec(name, None, is_package=True)
            present.submodule_search_locations = [base]
        return present

    def script_finder(path: str) -> _EditedScript:
        # The interpreter itself asks the path hooks about its script, just before it reads it.
        if sys._getframe().f_back is None:
            if snapshot.has(path):
                source = snapshot.source(path)
                if snapshot.is_edited(path):
                    return _EditedScript(path, source)
            elif path.endswith(".py") and "-packages/" not in path and os.path.isfile(path):
                _note(f"{path} was not copied at submission; the job runs it as it is now")
        raise ImportError

    def removed_folder_finder(path: str) -> FileFinder:
        if not snapshot.has_folder(path):
            raise ImportError
        return FileFinder(path)

    # Python reads code through `open_code`, as `runpy` does in a spawned process.
    io.open_code = _io.open_code = open_code
    SourceFileLoader.get_code = code_of  # type: ignore[method-assign,assignment]
    FileFinder.find_spec = spec_of  # type: ignore[method-assign,assignment]
    sys.path_hooks += [script_finder, removed_folder_finder]


class _EditedScript:
    """Python takes a script that has a finder for a folder, and runs the `__main__` found there."""

    def __init__(self, path: str, source: bytes) -> None:
        self._path, self._source = path, source

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<ebbtide>", "exec")

    def run(self, main: dict[str, Any]) -> None:
        """Puts all back as it is for a script."""
        path = self._path
        del sys.path_importer_cache[path]
        sys.path[0] = os.path.dirname(os.path.realpath(path))
        loader = SourceFileLoader("__main__", path)
        main.update(__file__=path, __spec__=None, __package__=None, __loader__=loader)
        exec(compile(self._source, path, "exec", dont_inherit=True), main)


def _present_text(path: str) -> bytes | None:
    try:
        with _open_code(os.path.abspath(path)) as file:
            return file.read()
    except OSError:
        return None


def _print_exception(*exception: Any) -> None:
    """Python's own would quote the lines of the edited file."""
    import traceback

    traceback.print_exception(*exception)


def _note(text: str) -> None:
    sys.stderr.write(f"ebbtide: {text}\n")
