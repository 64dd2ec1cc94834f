"""`init_from=`: fills a model and its masters from files."""
