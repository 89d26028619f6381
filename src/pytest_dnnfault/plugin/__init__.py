"""The pytest plugin. Until a test uses it, it imports neither NumPy nor a framework."""

from .fixtures import fault_campaign as fault_campaign
from .fixtures import faulty_model as faulty_model
from .fixtures import federated_repair as federated_repair
from .markers import pytest_collection_modifyitems as pytest_collection_modifyitems
from .markers import pytest_pycollect_makeitem as pytest_pycollect_makeitem
from .options import pytest_addoption as pytest_addoption
from .recording import pytest_runtest_call as pytest_runtest_call
from .recording import pytest_runtest_makereport as pytest_runtest_makereport
from .session import pytest_configure as pytest_configure
