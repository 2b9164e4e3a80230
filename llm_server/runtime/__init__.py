"""Helpers for gevent, sockets and logging, shared by web processes and workers."""
