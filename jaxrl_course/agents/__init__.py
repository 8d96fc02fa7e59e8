"""The methods, one to a file, and the bases that they stand on."""
