"""The ways to fewer kernel launches on a GPU or TPU. Only `backends` imports from here."""
