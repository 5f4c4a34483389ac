"""The one use of deltalake's private parts: finding the folder of a table's Arrow dataset."""

from typing import Any


def table_root(dataset: Any) -> str | None:
    """The URL of the Delta table behind an Arrow dataset, whose file names are relative to it.

    None for any other dataset, or if deltalake's internals have changed. An output inside the table
    is still refused then, because the folders above every output are searched for a Delta log.
    """
    try:
        store = dataset.filesystem.handler._handler
        is_delta = type(store).__name__ == "DeltaFileSystemHandler"
        root = store.__getnewargs__()[0] if is_delta else None
    except (AttributeError, LookupError):
        return None
    return root if isinstance(root, str) else None
