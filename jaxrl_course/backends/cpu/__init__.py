"""Ways around XLA's CPU compiler. The other rooms reach them through `backends`."""
