DTYPES: dict[str, int]
"""The code of each dtype that the kernel reads, by NumPy name."""

def summarize(address: int, numel: int, dtype: int, checksum: bool, threads: int, /) -> bytes:
    """A packed `Summary` of the dense buffer at `address`, which the caller keeps alive."""

def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""

def use_instruction_set(name: str, /) -> bool:
    """Overrides the choice of the best, for tests and benchmarks. False if it cannot run here."""
