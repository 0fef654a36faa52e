"""Error rates, their intervals, and reports."""
