"""Estimation of the MS's shift and blur relative to the PAN."""
