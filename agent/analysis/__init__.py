"""Questions that are asked of a store, a file or folder for each. Nothing here prints."""
