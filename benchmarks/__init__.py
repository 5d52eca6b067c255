"""Measurements that take too long for the tests. The Makefile has a target for each."""
