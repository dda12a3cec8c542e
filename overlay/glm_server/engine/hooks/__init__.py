"""Changes to sglang's behaviour. `table.py` lists them, and says how to add one."""
