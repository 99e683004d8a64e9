"""Support code for the algorithms: the provider, the engine process, setup and layer styling."""
