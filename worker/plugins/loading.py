"""From `module:object[:name=value,...]` to a plugin."""

import os
import pkgutil
import sys

from tokenloom.protocol.errors import StartupError
from tokenloom.worker.plugins.api import Plugin


def load_plugin(spec: str) -> Plugin:
    """Imports and returns the plugin that `module:object[:name=value,...]` names.

    The object is a `Plugin`, or a class or function that makes one from the settings.
    """
    module, _, rest = spec.partition(":")
    name, _, settings = rest.partition(":")
    pairs = [setting.partition("=") for setting in settings.split(",") if setting]
    if not module or not name or not all(equals for _, equals, _ in pairs):
        raise StartupError(f"--plugin takes module:object[:name=value,...], not {spec!r}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that no file there shadows a library
    try:
        plugin = pkgutil.resolve_name(f"{module}:{name}")
        if settings or not isinstance(plugin, Plugin):
            plugin = plugin(**{key: value for key, _, value in pairs})
    except Exception as error:  # it is the user's code
        raise StartupError(
            f"cannot load the plugin {spec}: {type(error).__name__}: {error}"
        ) from None
    if not isinstance(plugin, Plugin):
        raise StartupError(f"{spec} must be, or return, a tokenloom.worker.plugins.Plugin")
    if isinstance(plugin.tensors, str):
        raise StartupError(f"the `tensors` of {spec} must be a list of names, not a string")
    return plugin
