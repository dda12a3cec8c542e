"""All that runs inside sglang's processes. Private.

launch.py   the engine's main process
plugin.py   the entry points through which sglang loads the rest
model/      the adapter: our model, in the classes that sglang calls. It changes nothing in sglang.
hooks/      changes to sglang's behaviour; start at `hooks/table.py`
cpu/        the platform and the hooks that sglang needs on a machine with no GPU
http/       the hooks and the middleware of sglang's HTTP server
"""
