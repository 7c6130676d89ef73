"""One reader per file format, each a thin layer over the format's usual library."""
