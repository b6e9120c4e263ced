"""One run's statistics, verdict, table and page."""
