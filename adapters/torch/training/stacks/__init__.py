"""A file for each library that shards a model or its optimizer, with all of that library's quirks,
private names included. `libraries.py` starts each once the program has imported the library."""
