"""Tests of a cluster whose nodes, pods and Services have only IPv6 addresses."""
