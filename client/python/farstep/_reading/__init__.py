"""Reads the weights that a running job publishes."""
