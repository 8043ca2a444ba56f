"""One reader per annotation format. A reader converts a `FileIndex` to a `DatasetIndex`."""
