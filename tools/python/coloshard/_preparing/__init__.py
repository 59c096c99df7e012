"""`prepare`: turns training data into records that colotrain reads by itself."""
