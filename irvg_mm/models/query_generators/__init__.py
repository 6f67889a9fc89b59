"""Generators of the queries that the MFSD decoder refines."""
