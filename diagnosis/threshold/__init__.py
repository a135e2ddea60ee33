"""A statistic or a note that has crossed a limit set by the user."""
