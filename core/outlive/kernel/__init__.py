"""The rules of a durable run, written once for every framework and for jobs."""
