"""Users' data in any accepted form, as NumPy batches that can be read in any order."""
