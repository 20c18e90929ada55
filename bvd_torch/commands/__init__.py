"""What each ``bvd`` command does once its arguments are parsed: a module each, with ``run(arguments)``."""
