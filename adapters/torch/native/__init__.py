"""C++: what runs for every module call and every gradient. It reaches PyTorch through Python's C
API alone, so one build serves every release. `_visits.pyi` documents it."""
