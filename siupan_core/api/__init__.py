"""The public functions, on files and on arrays."""
