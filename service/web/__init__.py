"""What the service and the worker share: the token guard, problem+json, logs, metrics and listening."""
