"""`initialize`: gives a model on the meta device its constructor's values."""
