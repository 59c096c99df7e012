"""`save`: writes a model and its optimizer as a checkpoint."""
