"""A worker that has done its imports, and waits to be told its model.

Its one argument is a descriptor, from which it reads the command's arguments as JSON.
"""

import json
import os
import sys

import tokenloom.models.resolve
import tokenloom.worker.process  # noqa: F401
from tokenloom.cli import build_app, main
from tokenloom.launch.fleet.local_worker import KERNELS_VARIABLE
from tokenloom.runtime.children import exit_with_parent
from tokenloom.worker.kernels.selection import load_kernels

if __name__ == "__main__":
    exit_with_parent()
    build_app()["worker"].assemble_argument_collection()  # for what the parser imports
    if os.environ.get(KERNELS_VARIABLE):
        load_kernels()
    with open(int(sys.argv[1]), "rb") as pipe:
        sys.argv[1:] = json.loads(pipe.read() or "[]")
    if sys.argv[1:]:
        main()
