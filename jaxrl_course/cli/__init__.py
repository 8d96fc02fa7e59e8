"""The `jaxrl` command: arguments in, tables out. JAX is imported only once a command runs."""
