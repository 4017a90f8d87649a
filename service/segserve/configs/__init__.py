"""Readers of the config files that exporters write."""
