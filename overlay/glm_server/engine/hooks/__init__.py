"""Changes to sglang's behaviour. `table.py` lists the functions that they wrap."""
