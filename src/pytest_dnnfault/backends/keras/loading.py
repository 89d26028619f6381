"""Opens saved Keras models."""

from os import PathLike
from pathlib import Path
from typing import Any

import keras


def open_model(model: Any) -> Any:
    """The model itself, or the one in a file, whose code is never run."""
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    if not isinstance(model, str | PathLike):
        return model
    # A plain string could name a remote file, which Keras would fetch.
    path = Path(model).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {model}.")
    try:
        # Keras lets a program switch safe mode off globally, which would override the argument.
        with keras.src.saving.serialization_lib.SafeModeScope(True):
            return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"{model} cannot be loaded without running code from it, or is damaged. If you trust it, load it "
            f"yourself and pass the model. Keras said: {error}"
        ) from error
