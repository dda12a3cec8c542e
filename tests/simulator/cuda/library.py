"""The calls that the preloaded library has for Python."""

import ctypes

native = ctypes.PyDLL(None)
native.simcard_timing.argtypes = native.simcard_reaches.argtypes = [ctypes.c_void_p]
native.simcard_enqueue.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]
native.simcard_zero.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
native.simcard_fences.restype = ctypes.c_long


def note(event, detail=""):
    native.simcard_note(event.encode(), detail.encode())
