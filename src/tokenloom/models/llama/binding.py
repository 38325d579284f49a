"""Refusing a llama-cpp-python that would crash: its structs pass by value, and they change."""

from importlib.metadata import PackageNotFoundError, version

from tokenloom.protocol.errors import StartupError

TESTED_VERSION = "0.3.38"
REINSTALL = (
    "pip install --force-reinstall --no-cache-dir --no-deps "
    f"--no-binary llama-cpp-python llama-cpp-python=={TESTED_VERSION}"
)


def check_binding() -> None:
    """Raises `StartupError` unless llama-cpp-python is the tested version, and loads."""
    try:
        found = version("llama-cpp-python")
    except PackageNotFoundError:
        raise StartupError(f"llama-cpp-python is not installed; run `{REINSTALL}`") from None
    if found.partition("+")[0] != TESTED_VERSION:
        raise StartupError(
            f"llama-cpp-python {found} is untested, and its C structs may differ from those of "
            f"{TESTED_VERSION}; run `{REINSTALL}`"
        )
    try:
        import llama_cpp  # noqa: F401 (loads the shared libraries)
    except (OSError, RuntimeError) as error:  # such as a CUDA build where there is no driver
        raise StartupError(f"llama.cpp does not load ({error}); run `{REINSTALL}`") from None
