"""Making a finished output visible in one step: on a disk (`local`), or in an object `store`."""
