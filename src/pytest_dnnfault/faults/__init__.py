"""Kinds of fault, the number formats and sites that they strike, and tables of them."""
