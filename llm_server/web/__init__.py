"""The web process: gunicorn's master, its gevent workers, and the HTTP that they speak."""
