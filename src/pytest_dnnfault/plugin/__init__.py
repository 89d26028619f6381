"""The pytest plugin. Until a test uses it, it imports neither NumPy nor a framework."""

from .fixtures import fault_campaign as fault_campaign
from .fixtures import faulty_model as faulty_model
from .fixtures import federated_repair as federated_repair
from .options import pytest_addoption as pytest_addoption
from .session import pytest_configure as pytest_configure
from .session import pytest_load_initial_conftests as pytest_load_initial_conftests
