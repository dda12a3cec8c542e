"""Starting a server and watching it: settings, admission, launch and supervision."""
