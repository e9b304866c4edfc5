"""The CPU's templates. Each module has the name of a family, and defines `TEMPLATE`."""
