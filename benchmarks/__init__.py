"""`make bench` runs each bench_*.py in a process of its own. See docs/performance.md."""
