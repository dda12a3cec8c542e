"""Starting a server and watching it: settings, the memory check, launch and supervision."""
