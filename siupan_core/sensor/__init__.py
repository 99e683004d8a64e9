"""The sensor model: filters, resampling, and the geometry of the MS relative to the PAN."""
