"""The transport across machines, on Flower's Fleet API.

Flower's own programs run whatever app a run brings, and anyone who reaches a SuperLink can start a run. So they are
not used. Our server offers only the Fleet routes, and our nodes never fetch an app: no code travels, only data.
`superlink` and `connection` are the two files that use Flower's internals.
"""

import os
import warnings
from importlib import import_module

# Flower calls out to the network unless these are set before it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

# Flower's own imports use deprecated names, which would fail a user's run under -W error.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import_module("flwr.supernode.fleet_http_client")
