"""Reading CSV files, with an error instead of a guess wherever a file is ambiguous.

`reader` runs the two passes, and is the place to start. `dialect` detects the delimiter and the
header, `formats` parses cells as numbers and dates, and `inference` chooses each column's type.
"""
