"""Errors whose message is meant for the user: it names the cause and the remedy."""


class AgentError(Exception):
    """The command line prints it and exits with 2."""


class ConfigError(AgentError):
    """The config file cannot be used."""


class StoreError(AgentError):
    """The store cannot be opened, or does not hold what was asked for."""


class QueryError(StoreError):
    """DuckDB refused the SQL."""
