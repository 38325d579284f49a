"""Every message between our processes, their limits, and the sockets that carry them."""

import sys

from tokenloom.protocol.engine import control, handshake, outputs, reports, requests

# The first release's manual names these modules here.
for _module in (control, handshake, outputs, reports, requests):
    sys.modules[_module.__name__.replace(".engine", "")] = _module
