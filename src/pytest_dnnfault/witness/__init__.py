"""The model's own call confirms what the engine, a cache or a worker says."""
