"""The Flower apps, and the two ways to run them."""

import os
import warnings
from importlib import import_module

# Flower calls out to the network unless these are set before it is imported.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
os.environ.update(QUIET)

# Flower's own imports use deprecated names, which would fail a user's run under -W error.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    for _module in ("flwr.app", "flwr.clientapp", "flwr.serverapp"):
        import_module(_module)
