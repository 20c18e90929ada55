"""A small compiler that trains many copies of a module. It knows nothing of jobs or plans."""
