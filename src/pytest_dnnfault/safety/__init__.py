"""From campaigns and a data sheet to the figures of a safety case."""
