"""A worker that has done its imports, and waits to be told its model.

Its one argument is a descriptor, from which it reads the command's arguments as JSON.
"""

import json
import sys

import tokenloom.models.resolve
import tokenloom.worker.process  # noqa: F401
from tokenloom.cli import build_app, main
from tokenloom.runtime.children import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    build_app()["worker"].assemble_argument_collection()  # for what the parser imports
    with open(int(sys.argv[1]), "rb") as pipe:
        sys.argv[1:] = json.loads(pipe.read() or "[]")
    if sys.argv[1:]:
        main()
