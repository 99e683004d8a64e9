"""Quality metrics for any fused image, comparison of methods on a pair, and HTML reports."""
