"""`load` and `plan`: options, placement, conversion and the report."""
