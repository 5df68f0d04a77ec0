"""The same as runtime_pages, for the pages on the judge and on operations."""

ENTRIES = {}
