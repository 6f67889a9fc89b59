"""Complete models and their postprocessing."""
