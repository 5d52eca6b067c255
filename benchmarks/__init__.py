"""Measurements that take too long for the tests. The Makefile has a target for each."""

from launcher.libraries import hide_from_transformers

hide_from_transformers("torchao")  # or each process pays for importing it
