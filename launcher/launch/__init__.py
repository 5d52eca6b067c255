"""Starts ranks, and finds out about ranks that another launcher has started."""
