"""Choosing layers, converting them for a back end, and reporting what was done."""
