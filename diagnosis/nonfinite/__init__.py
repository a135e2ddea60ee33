"""NaN and inf: the site, the op and the rank where they began."""
