"""Publishing a finished output atomically.

`local` does it with renames on a file system. `store` does it with a commit log in an object store,
and defines the file names that both use.
"""
