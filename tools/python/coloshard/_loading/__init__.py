"""`materialize`: fills a model and its optimizer from a checkpoint."""
