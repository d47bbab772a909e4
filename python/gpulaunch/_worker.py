"""A worker of `notebook_launcher`. It runs as a script, and reads what `_payload.py` wrote."""

from __future__ import annotations

import linecache
import pickle
import sys
import traceback


def main() -> None:
    with open(sys.argv.pop(), "rb") as file:
        sys.path[:] = pickle.load(file)
        unpickler = pickle.Unpickler(file)
        function, args = unpickler.load()
        definitions, cells = unpickler.load()
    for name, lines in cells.items():
        linecache.cache[name] = (len("".join(lines)), None, lines, name)
    # The built-in hook reads source lines only from files.
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = traceback.print_exception
    globals().update(definitions)
    function(*args)


if __name__ == "__main__":
    main()
